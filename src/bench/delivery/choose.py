"""The delivery that suits a device."""

from collections.abc import Collection

import torch

from bench.delivery.device import device_named
from bench.delivery.finish import Finish
from bench.delivery.transfer import Delivery, OverlappedDelivery


def open_delivery(
    device_name: str | torch.device,
    output: str,
    *,
    pinned: bool = True,
    with_labels: bool = False,
    fresh_batches: bool = False,
    dtype: torch.dtype = torch.float32,
    exact: Collection[str] = (),
) -> Delivery:
    """A delivery to keep for the life of one loader: overlapped for a GPU with `pinned`, and otherwise blocking.

    `Finish` explains `output` and `exact`. With `with_labels`, the labels are copied to the device too.
    `fresh_batches` says that the loader never writes over a batch that it has put on the device itself.
    """
    device = device_named(device_name)
    finish = Finish(device.torch_device, output, dtype, exact)
    if pinned and device.queues_work:
        return OverlappedDelivery(device, finish, with_labels=with_labels, fresh_batches=fresh_batches)
    return Delivery(device, finish, with_labels=with_labels)
