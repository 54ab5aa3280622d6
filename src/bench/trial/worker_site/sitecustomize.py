"""Python runs this at its start in the workers of an out-of-core trial, which has put this folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import sys
from contextlib import suppress
from pathlib import Path

with suppress(ImportError):  # A loader may start another Python, which lacks this package.
    from bench.trial.unmapping import serve_evictor

    serve_evictor()

# This file hides any other of its name, so that one is run from here.
_elsewhere = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
if (_hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", _elsewhere)) and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
