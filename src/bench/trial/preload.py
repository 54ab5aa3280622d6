"""Imported by the fork server as it starts, so that no trial pays for these imports."""

import faulthandler
import gc
import importlib
import os
from contextlib import suppress

# CUDA does not survive a fork, and a library may ask torch for it on import. This way of asking does not start it.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
faulthandler.enable()  # A library that crashes on import leaves its stack in the server's output.
gc.disable()  # Imports make many objects and little garbage.
for _module in filter(None, os.environ.get("BENCH_PRELOAD", "").split(",")):
    with suppress(Exception):  # The trial that needs a broken library will import it again, and report the error.
        importlib.import_module(_module)
gc.freeze()  # A collection in a child would touch, and so copy, every page of the server.
gc.enable()
