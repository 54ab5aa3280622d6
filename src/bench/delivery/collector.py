"""Tell whether Python's garbage collector is running on this thread.

A pass that was left early, and is held by a cycle of references, is closed by the collector. That happens on any thread
and under any lock, so the pass must not wait for its threads then. They end by themselves once their pools are gone.
"""

import gc
import threading

_this_thread = threading.local()
gc.callbacks.append(lambda phase, _: setattr(_this_thread, "is_collecting", phase == "start"))


def is_collecting() -> bool:
    return getattr(_this_thread, "is_collecting", False)
