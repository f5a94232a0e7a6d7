"""Install what is needed and run the tests. Arguments go to pytest; --peers adds the heavy ones."""

import os
import sys

from environment import ROOT, install, run_python

install("test", *(["peers"] if "--peers" in sys.argv else []))
os.chdir(ROOT)
run_python("-m", "pytest", *sys.argv[1:])
