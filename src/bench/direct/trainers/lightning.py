"""The callback that Lightning adds to every trainer, through an entry point. It does nothing to other loaders."""

import importlib
from typing import Any

from bench.direct.trainers import Share, choose_share


class Hooks:
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Only the data-parallel ranks share out the rows."""
        ranks = trainer.distributed_sampler_kwargs
        choose_share(ranks and Share(ranks["rank"], ranks["num_replicas"]))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        choose_share(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        choose_share(None)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loaders = _ours(trainer.train_dataloader)
        if not loaders:
            return
        # Lightning 2.6 leaves this out if the loaders were made before it read the checkpoint, as they are for a
        # `configure_optimizers` that asks for `estimated_stepping_batches`.
        trainer.fit_loop._load_combined_loader_states()
        # It ends an epoch by its own count of batches, which on other ranks or with another batch size is another.
        position = max(loaders, key=len).sampler.position
        progress = trainer.fit_loop.epoch_loop.batch_progress.current
        for name in ("ready", "started", "processed", "completed"):
            setattr(progress, name, getattr(progress, name) + position.moved)
        position.moved = 0

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        """Every validation sees the same cells, also if it sees only some."""
        for loader in _ours(trainer.val_dataloaders):
            if not loader.host.has_own_batches:
                loader.sampler.set_epoch(0)


def callback(package: str = "lightning.pytorch") -> Any:
    """Lightning comes as two packages, and each takes only callbacks of its own class."""
    bases = Hooks, importlib.import_module(package).Callback
    return type("DirectLoaderCallback", bases, {"__reduce__": lambda _: (callback, (package,))})()


def callback_for_pytorch_lightning() -> Any:
    return callback("pytorch_lightning")


def _ours(loaders: Any) -> list[Any]:
    """This goes by their sampler, so that it holds for a watched one, and imports nothing for a script with none."""
    if isinstance(loaders, dict | list | tuple):
        return [own for item in (loaders.values() if isinstance(loaders, dict) else loaders) for own in _ours(item)]
    return [loaders] if hasattr(getattr(loaders, "sampler", None), "start_pass") else []
