"""A test double of torch.cuda, whose streams do their work as late as CUDA's rules allow. It never gives a figure.

Memory "on the device" is CPU memory that holds zeros until a stream gets round to filling it. A stream runs only as
far as some wait forces it, so a missing wait shows as wrong values on every run, and not once in a thousand.

Its events still tell the times that a GPU would: work starts once it is queued and the stream is free, only the
spinning kernel takes any time, and a wait on the host sleeps until then.
"""

import ctypes
import sys
import threading
import time
from collections import deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.delivery import finish
from bench.delivery.tensors import parts_of

CYCLES_PER_SECOND = 10**9
_NEED_THE_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}  # Such as item() and nonzero().
_REAL = SimpleNamespace(to=torch.Tensor.to, numpy=torch.Tensor.numpy, copy_=torch.Tensor.copy_, empty=torch.empty)


def sleep_until(moment):
    if (seconds := moment - time.perf_counter()) > 0:
        time.sleep(seconds)


class Stream:
    def __init__(self, cuda):
        self.cuda, self.queue, self.queued, self.done = cuda, deque(), 0, 0
        self.free_at = 0.0
        cuda.streams.append(self)

    def enqueue(self, work, seconds=0.0, not_before=0.0):
        with self.cuda.lock:
            self.free_at = max(self.free_at, time.perf_counter(), not_before) + seconds
            self.queue.append(work)
            self.queued += 1
            return self.queued

    def run_until(self, position):
        with self.cuda.lock, torch._C._DisableTorchDispatch():
            while self.done < position:
                self.queue.popleft()()
                self.done += 1

    def synchronize(self):
        if self.cuda.honours_wait():
            self.drain()

    def drain(self):
        sleep_until(self.free_at)
        self.run_until(self.queued)

    def wait_event(self, event):
        if self.cuda.honours_wait():
            self.enqueue(event.force, not_before=event.due)


class Event:
    def __init__(self, cuda, blocking):
        self.cuda, self.blocking, self.seconds = cuda, blocking, None
        cuda.live_events += 1

    def __del__(self):
        self.cuda.live_events -= 1

    def record(self, stream):
        self.stream, self.seconds = stream, None
        self.position = stream.enqueue(lambda: setattr(self, "seconds", self.due))
        self.due = stream.free_at

    def query(self):
        if time.perf_counter() >= self.due:
            self.force()
        return self.seconds is not None

    def force(self):
        self.stream.run_until(self.position)

    def synchronize(self):
        assert self.blocking, "this wait would spin on a core"
        self.cuda.event_waits += 1
        if self.cuda.honours_wait():
            sleep_until(self.due)
            self.force()

    def elapsed_time(self, end):
        assert None not in (self.seconds, end.seconds), "CUDA gives no time for an event that has not happened"
        return 1000 * (end.seconds - self.seconds)


class LateCuda(TorchDispatchMode):
    """`ignored_wait` is the file and line of a wait to pass over, as if it had been removed from the code.

    `stalls` counts the times that the host waited for a whole stream or device, and `event_waits` for an event.
    `gpu` is the one that holds the memory. `contexts` has the number of each GPU on which CUDA would have opened one.
    """

    def __init__(self, ignored_wait=None, gpu=0):
        super().__init__()
        self.gpu, self.contexts, self.event_waits = torch.device("cuda", gpu), set(), 0
        self.ignored_wait, self.lock, self.streams = ignored_wait, threading.RLock(), []
        self.default_device = "cpu"
        self.default, self.local = Stream(self), threading.local()
        self.pinned, self.memory = [], {}  # Pinned tensors, and by address the streams that may use device memory.
        self.live_events, self.spun_seconds, self.stalls = 0, 0.0, 0

    def honours_wait(self):
        callers = sys._getframe(2), sys._getframe(3)  # A wait may go through `Device.wait_for`.
        return all((caller.f_code.co_filename, caller.f_lineno) != self.ignored_wait for caller in callers)

    def current_device(self):
        return getattr(self.local, "device", 0)

    def set_device(self, device):
        self.local.device = torch.device(device).index
        self.use_current_device()

    def use_current_device(self):
        self.contexts.add(self.current_device())

    @contextmanager
    def device(self, device):
        before = self.current_device()
        self.set_device(device)
        yield
        self.local.device = before

    def current_stream(self, device=None):
        return getattr(self.local, "stream", self.default)

    @contextmanager
    def stream(self, stream):
        before, self.local.stream = self.current_stream(), stream
        yield
        self.local.stream = before
        self.use_current_device()

    def synchronize(self, device=None):
        self.stalls += 1
        if self.honours_wait():
            for stream in self.streams:
                stream.drain()

    def spin(self, cycles):
        seconds = cycles / CYCLES_PER_SECOND
        self.current_stream().enqueue(lambda: setattr(self, "spun_seconds", self.spun_seconds + seconds), seconds)

    def holds(self, tensor):
        return self._block(tensor) is not None

    def _block(self, tensor):
        with torch._C._DisableTorchDispatch():
            return self.memory.get(parts_of(tensor)[0].untyped_storage().data_ptr())

    def _allocate(self, like):
        with torch._C._DisableTorchDispatch():
            tensor = torch.zeros(max(1, like.numel()), dtype=like.dtype, device="cpu")[: like.numel()].view(like.shape)
        self.memory[tensor.untyped_storage().data_ptr()] = SimpleNamespace(tensor=tensor, users={self.current_stream()})
        return tensor

    def record_stream(self, tensor, stream):
        if self.honours_wait():
            self._block(tensor).users.add(stream)

    def empty(self, *shape, pin_memory=False, device=None, **options):
        tensor = _REAL.empty(*shape, device=device or self.default_device, **options)
        if pin_memory:
            assert not tensor.is_meta, "only the host's memory can be pinned"
            self.use_current_device()
            self.pinned.append(tensor)
        return tensor

    def sparse(self, make, *parts, device=None, **options):
        return make(*parts, device=device and "cpu", **options)

    def is_pinned(self, tensor):
        self.use_current_device()
        return any(0 <= tensor.data_ptr() - block.data_ptr() < block.nbytes for block in self.pinned)

    def to(self, tensor, target=None, *more, non_blocking=False, **options):
        if not isinstance(target, str | torch.device) or torch.device(target).type != "cuda":
            return _REAL.to(tensor, target, *more, **options)
        return self.copy_(self._allocate(tensor), tensor, non_blocking)

    def copy_(self, target, source, non_blocking=False):
        if not self.holds(target) or self.holds(source):
            return _REAL.copy_(target, source)
        stream, late = self.current_stream(), non_blocking and self.is_pinned(source)
        if late:  # Like the GPU, the copy knows only an address, and does not keep the source from being used again.
            raw = (ctypes.c_uint8 * source.nbytes).from_address(source.data_ptr())
            source = torch.frombuffer(raw, dtype=source.dtype).view(source.shape)
        stream.enqueue(lambda: _REAL.copy_(target, source))
        if not late:
            self.stalls += 1
            stream.drain()
        return target

    def numpy(self, tensor, force=False):
        if self.holds(tensor):
            assert force, "a tensor on the device has no NumPy view"
            self.stalls += 1
            self.current_stream().drain()
        with torch._C._DisableTorchDispatch():
            return _REAL.numpy(tensor, force=force)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        """Work on device memory is queued. It is tried at once as well, but only to learn its result's shape."""
        inputs = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor) and self.holds(leaf)]
        assert not inputs or not {*operation.tags} & _NEED_THE_VALUES, f"{operation} would wait for the stream"
        result = operation(*arguments, **(options or {}))
        if not inputs or not isinstance(result, torch.Tensor) or self.holds(result):  # The last is a view.
            return result
        for tensor in inputs:
            assert self.current_stream() in self._block(tensor).users, "another stream may reuse this memory"
        target = self._allocate(result)
        self.current_stream().enqueue(lambda: _REAL.copy_(target, operation(*arguments, **(options or {}))))
        return target


@contextmanager
def late_cuda(ignored_wait=None, gpu=0):
    """Within it, "cuda" is the double. Work on the device must be queued from this thread, and copies from any."""
    cuda = LateCuda(ignored_wait, gpu)
    in_torch_cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 2,
        "memory_allocated": lambda index: len(cuda.memory) * (index == gpu),
        "current_device": cuda.current_device,
        "set_device": cuda.set_device,
        "device": cuda.device,
        "get_device_properties": lambda device: SimpleNamespace(uuid="double"),
        "Stream": lambda device: Stream(cuda),
        "Event": lambda enable_timing, blocking=False: Event(cuda, blocking),
        "current_stream": cuda.current_stream,
        "stream": cuda.stream,
        "synchronize": cuda.synchronize,
        "_sleep": cuda.spin,
    }
    with pytest.MonkeyPatch.context() as patch, cuda:
        for name, stand_in in in_torch_cuda.items():
            patch.setattr(torch.cuda, name, stand_in)
        for name in ("to", "copy_", "numpy", "is_pinned", "record_stream"):
            patch.setattr(torch.Tensor, name, property(lambda tensor, name=name: partial(getattr(cuda, name), tensor)))
        patch.setattr(torch.Tensor, "device", property(lambda x: cuda.gpu if cuda.holds(x) else torch.device("cpu")))
        patch.setattr(torch.Tensor, "is_cpu", property(lambda x: not cuda.holds(x)))
        patch.setattr(torch, "empty", cuda.empty)
        for name in ("sparse_csr_tensor", "sparse_coo_tensor"):
            patch.setattr(torch, name, partial(cuda.sparse, getattr(torch, name)))
        patch.setattr(finish, "_working_kernel", lambda device, dtype: None)  # Triton cannot launch on the double.
        yield cuda
