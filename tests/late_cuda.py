"""A test double of torch.cuda, whose streams do their work as late as CUDA's rules allow. It never gives a figure.

Memory "on the device" is CPU memory that holds zeros until a stream gets round to filling it. A stream runs only as
far as some wait forces it, so a missing wait shows as wrong values on every run, and not once in a thousand.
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

GPU = torch.device("cuda:0")
CYCLES_PER_SECOND = 10**9
_NEED_THE_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}  # Such as item() and nonzero().
_REAL = SimpleNamespace(to=torch.Tensor.to, numpy=torch.Tensor.numpy, copy_=torch.Tensor.copy_, empty=torch.empty)


class Stream:
    def __init__(self, cuda):
        self.cuda, self.queue, self.queued, self.done = cuda, deque(), 0, 0
        cuda.streams.append(self)

    def enqueue(self, work):
        with self.cuda.lock:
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
            self.run_until(self.queued)

    def wait_event(self, event):
        if self.cuda.honours_wait():
            self.enqueue(event.force)


class Event:
    def __init__(self, cuda):
        self.cuda, self.seconds = cuda, None
        cuda.live_events += 1

    def __del__(self):
        self.cuda.live_events -= 1

    def record(self, stream):
        self.stream = stream
        self.position = stream.enqueue(lambda: setattr(self, "seconds", time.perf_counter() + self.cuda.spun_seconds))

    def force(self):
        self.stream.run_until(self.position)

    def synchronize(self):
        if self.cuda.honours_wait():
            self.force()

    def elapsed_time(self, end):
        assert None not in (self.seconds, end.seconds), "CUDA gives no time for an event that has not happened"
        return 1000 * (end.seconds - self.seconds)


class LateCuda(TorchDispatchMode):
    """`ignored_wait` is the file and line of a wait to pass over, as if it had been removed from the code.

    `stalls` counts the times that the host waited for a whole stream or device.
    """

    def __init__(self, ignored_wait=None):
        super().__init__()
        self.ignored_wait, self.lock, self.streams = ignored_wait, threading.RLock(), []
        self.default, self.local = Stream(self), threading.local()
        self.pinned, self.memory = [], {}  # Pinned tensors, and by address the streams that may use device memory.
        self.live_events, self.spun_seconds, self.stalls = 0, 0.0, 0

    def honours_wait(self):
        caller = sys._getframe(2)
        return (caller.f_code.co_filename, caller.f_lineno) != self.ignored_wait

    def current_stream(self, device=None):
        return getattr(self.local, "stream", self.default)

    @contextmanager
    def stream(self, stream):
        before, self.local.stream = self.current_stream(), stream
        yield
        self.local.stream = before

    def synchronize(self, device=None):
        self.stalls += 1
        if self.honours_wait():
            for stream in self.streams:
                stream.run_until(stream.queued)

    def spin(self, cycles):
        self.current_stream().enqueue(
            lambda: setattr(self, "spun_seconds", self.spun_seconds + cycles / CYCLES_PER_SECOND)
        )

    def holds(self, tensor):
        return self._block(tensor) is not None

    def _block(self, tensor):
        with torch._C._DisableTorchDispatch():
            return self.memory.get(parts_of(tensor)[0].untyped_storage().data_ptr())

    def _allocate(self, like):
        with torch._C._DisableTorchDispatch():
            tensor = torch.zeros(max(1, like.numel()), dtype=like.dtype)[: like.numel()].view(like.shape)
        self.memory[tensor.untyped_storage().data_ptr()] = SimpleNamespace(tensor=tensor, users={self.current_stream()})
        return tensor

    def record_stream(self, tensor, stream):
        if self.honours_wait():
            self._block(tensor).users.add(stream)

    def empty(self, *shape, pin_memory=False, **options):
        tensor = _REAL.empty(*shape, **options)
        if pin_memory:
            self.pinned.append(tensor)
        return tensor

    def is_pinned(self, tensor):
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
        position = stream.enqueue(lambda: _REAL.copy_(target, source))
        if not late:
            self.stalls += 1
            stream.run_until(position)
        return target

    def numpy(self, tensor, force=False):
        if self.holds(tensor):
            assert force, "a tensor on the device has no NumPy view"
            self.stalls += 1
            self.current_stream().run_until(self.current_stream().queued)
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
def late_cuda(ignored_wait=None):
    """Within it, "cuda" is the double. Work on the device must be queued from this thread, and copies from any."""
    cuda = LateCuda(ignored_wait)
    in_torch_cuda = {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "get_device_properties": lambda device: SimpleNamespace(uuid="double"),
        "Stream": lambda device: Stream(cuda),
        "Event": lambda enable_timing: Event(cuda),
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
        patch.setattr(torch.Tensor, "device", property(lambda x: GPU if cuda.holds(x) else torch.device("cpu")))
        patch.setattr(torch.Tensor, "is_cpu", property(lambda x: not cuda.holds(x)))
        patch.setattr(torch, "empty", cuda.empty)
        patch.setattr(finish, "_working_kernel", lambda device, dtype: None)  # Triton cannot launch on the double.
        yield cuda
