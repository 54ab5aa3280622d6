"""Imported by the fork server as it starts, so that no trial pays for these imports."""

import faulthandler
import gc
import importlib
import json
import os
import sys
from contextlib import suppress

from bench.system.host import ALWAYS_RECORDED, IMPORTED, users_modules

# CUDA does not survive a fork, and a library may ask torch for it on import. This way of asking does not start it.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
faulthandler.enable()  # A library that crashes on import leaves its stack in the server's output.
gc.disable()  # Imports make many objects and little garbage.
sys.path[:0] = json.loads(os.environ.get("BENCH_BUILD_FOLDERS", "[]"))  # Or the working folder would come before them.
_modules = list(filter(None, os.environ.get("BENCH_PRELOAD", "").split(",")))
for _module in _modules:
    with suppress(Exception):  # The trial that needs a broken library will import it again, and report the error.
        importlib.import_module(_module)
IMPORTED.of([*ALWAYS_RECORDED, *(name.partition(".")[0] for name in _modules), *users_modules(sys.path)])
gc.freeze()  # A collection in a child would touch, and so copy, every page of the server.
gc.enable()
