"""The training step that follows each batch: a model's, an emulated one, or both."""

from bench.cells.batch import Batch
from bench.cells.errors import InputError
from bench.contracts import Step
from bench.delivery.device import Device
from bench.user_code import UserCall, UserCodeFailed


def make_step(model: UserCall | None, step_ms: float, n_genes: int, n_classes: int, device: Device) -> Step | None:
    """A step that trains `model` on a batch and then idles for `step_ms`, or None if neither is asked for."""
    if not model and not step_ms:
        return None
    train = _training_step(model, n_genes, n_classes, device) if model else None
    idle = device.idle_step(step_ms / 1000) if step_ms else None

    def step(batch: Batch) -> None:
        if train:
            train(batch)
        if idle:
            idle()

    return step


def _training_step(model: UserCall, n_genes: int, n_classes: int, device: Device) -> Step:
    users_step = model.call(n_genes=n_genes, n_classes=n_classes, device=device.torch_device)
    if not callable(users_step):
        raise InputError(f"{model.name} returned {type(users_step).__name__}. It should return a function step(batch).")

    def train(batch: Batch) -> None:
        if batch.labels is not None:
            batch.labels = batch.labels.long()  # Libraries keep codes as narrow as they can.
        try:
            users_step(batch)
        except Exception as error:
            raise UserCodeFailed.of(f"The step from {model.name}", error) from error

    return train
