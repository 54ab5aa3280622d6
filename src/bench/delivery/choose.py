"""The delivery that suits a device."""

from collections.abc import Collection

import torch

from bench.delivery.blocking import Delivery
from bench.delivery.device import device_named
from bench.delivery.finish import Finish
from bench.delivery.overlapped import OverlappedDelivery


def open_delivery(
    device_name: str | torch.device,
    output: str,
    *,
    pinned: bool = True,
    with_labels: bool = False,
    dtype: torch.dtype = torch.float32,
    exact: Collection[str] = (),
) -> Delivery:
    """A delivery to keep for the life of one loader: overlapped for a GPU with `pinned`, and otherwise blocking.

    `Finish` explains `output` and `exact`. With `with_labels`, the labels are copied to the device too.
    """
    device = device_named(device_name)
    kind = OverlappedDelivery if pinned and device.queues_work else Delivery
    return kind(device, Finish(device.torch_device, output, dtype, exact), with_labels=with_labels)
