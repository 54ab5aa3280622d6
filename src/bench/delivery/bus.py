"""How fast the bus carries pinned memory to a GPU. No loader's batches can cross it faster."""

import torch

from bench.delivery.device import device_named

_BYTES, _ROUNDS = 2**28, 5


def time_copies(device_name: str) -> float:
    """The bus's speed in bytes a second: the best of a few large copies from pinned memory to the GPU."""
    device = device_named(device_name)
    torch.cuda.set_device(device.torch_device)  # Or pinning would start a context on GPU 0.
    source = torch.empty(_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True).fill_(1)
    target = source.to(device.torch_device)
    seconds = []
    for _ in range(_ROUNDS):
        start = device.mark()
        target.copy_(source, non_blocking=True)
        end = device.mark()
        device.wait_for(end)
        seconds.append(device.seconds_between(start, end))
    return _BYTES / min(seconds)
