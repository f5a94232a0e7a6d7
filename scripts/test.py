"""Install what is needed and run the tests on every core. Arguments go to pytest."""

import os
import sys

from environment import ROOT, install, run_python

install("test", *(["peers"] if "--peers" in sys.argv else []))
os.chdir(ROOT)
run_python("-m", "pytest", "-n", "logical", "--maxprocesses=8", "--dist=loadfile", *sys.argv[1:])
