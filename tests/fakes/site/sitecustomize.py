"""Python imports this in each process that a test starts. See ``tests/fakes/guard.py``."""

import importlib.machinery
import importlib.util
import os
import sys

import read_only_nvml
import shortcuts

read_only_nvml.install()
if os.environ.get(shortcuts.VARIABLE):
    shortcuts.install()

# The interpreter's own file of this name, which ours hides.
_elsewhere = [each for each in sys.path if each != os.path.dirname(__file__)]
if _hidden := importlib.machinery.PathFinder.find_spec(__name__, _elsewhere):
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
