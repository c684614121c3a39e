"""Python imports this at start-up, in every process of a script that curry launched."""

import importlib.machinery
import importlib.util
import os
import sys

import curry_core.script.boot

_here = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _here]
curry_core.script.boot.start()

# This file hides any other of its name, so run that one too.
if (_spec := importlib.machinery.PathFinder.find_spec("sitecustomize")) and _spec.loader:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["sitecustomize"])
