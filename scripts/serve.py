"""Install what is needed and start the service. Arguments go to `lrn serve`."""

import sys

from environment import install, run_python

install()
run_python("-m", "service", "serve", *sys.argv[1:])
