"""transformers' `Trainer` for `DirectLoader`s."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from bench.cells.errors import InputError
from bench.direct.trainers import Share, choose_share

_STATE_FILE = "direct_loader.json"


class DirectTrainer(Trainer):  # type: ignore[misc]
    """Takes loaders as `train_dataset` and `eval_dataset`. Their `transform` makes the model's keyword arguments.

    The loaders decide the batch size and the shuffle. A checkpoint resumes on any number of ranks.
    """

    _resumed_at: int | None = None  # The step of the checkpoint.

    def get_train_dataloader(self) -> Any:
        return self._shared_out(self.train_dataset)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        loader = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return self.get_test_dataloader(self.eval_dataset if loader is None else loader)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        self._shared_out(test_dataset).set_epoch(0)
        return test_dataset

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # It stands at that batch already.

    def num_examples(self, dataloader: Any) -> int:
        return int(dataloader.shape[0])

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._resumed_at = None
        if folder and not self.args.ignore_data_skip:
            if not Path(folder, _STATE_FILE).exists():
                raise InputError(f"{folder} has no position of a loader. To resume without, set ignore_data_skip=True.")
            saved = json.loads(Path(folder, _STATE_FILE).read_text(encoding="utf-8"))
            self.get_train_dataloader().load_state_dict(saved["loader"])
            self._resumed_at = saved["step"]
        return super().train(resume_from_checkpoint, *arguments, **options)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """On other ranks an epoch has another number of steps, so the run's last step moves too."""
        *values, max_steps = super().set_initial_training_values(args, dataloader)
        if self._resumed_at is not None and args.max_steps < 0:
            (epoch, batches), together = self._position(), args.gradient_accumulation_steps
            max_steps += self._resumed_at - epoch * math.ceil(len(dataloader) / together) - batches // together
        return *values, max_steps

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        """`Trainer` would weigh all batches' losses alike, whatever their lengths."""
        loss, logits, labels = super().prediction_step(model, inputs, *arguments, **options)
        if loss is not None:
            n_rows = len(next(value for value in inputs.values() if torch.is_tensor(value)))
            self._losses.append(torch.stack([loss.float() * n_rows, loss.new_tensor(n_rows, dtype=torch.float32)]))
        return loss, logits, labels

    def evaluation_loop(self, dataloader: Any, *arguments: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        self._losses: list[torch.Tensor] = []
        output = super().evaluation_loop(dataloader, *arguments, metric_key_prefix=metric_key_prefix, **options)
        if self._losses:
            total, n_rows = self.accelerator.reduce(torch.stack(self._losses).sum(dim=0), "sum").tolist()
            output.metrics[f"{metric_key_prefix}_loss"] = total / n_rows
        return output

    def _init_training_state(self, *arguments: Any, **options: Any) -> Any:
        """Where to go on, which `Trainer` would work out from the step as if the ranks had never changed."""
        by_step = super()._init_training_state(*arguments, **options)
        return by_step if self._resumed_at is None else self._position()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save:  # First, so that a checkpoint that is otherwise whole has it.
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            saved = {"step": self.state.global_step, "loader": self.train_dataset.state_dict()}
            (folder / _STATE_FILE).write_text(json.dumps(saved), encoding="utf-8")
        super()._save_checkpoint(model, trial)

    def _position(self) -> tuple[int, int]:
        """The epoch, and its batches that are done, in whole steps."""
        position = self.train_dataset.sampler.position
        if position.batches == len(self.train_dataset):
            return position.epoch + 1, 0
        return position.epoch, position.batches - position.batches % self.args.gradient_accumulation_steps

    def _shared_out(self, loader: Any) -> Any:
        if not hasattr(loader, "each_once"):
            raise InputError(f"DirectTrainer takes a DirectLoader as a dataset, not a {type(loader).__name__}.")
        if (for_one_model := self.get_tp_size() * self.get_cp_size()) > 1:
            choose_share(Share(self.args.process_index // for_one_model, self.args.world_size // for_one_model))
        return loader
