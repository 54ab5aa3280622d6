"""A script that trains on a.h5ad under each front end, on whatever ranks it is started, and saves what each rank saw.

Each front end takes a batch size, a folder to save its third step in, and one to resume from. It returns the rows
of each batch, and if it gathers over the ranks, also what that gave.
"""

import json
import os
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, ParallelismConfig
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader, IterableDataset

from bench.direct import DirectLoader, InputError
from bench.direct.trainers.transformers import DirectTrainer

EPOCHS, SAVED_AT = 2, 3
RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Wrapped(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def plain(batch_size, folder, resume, wrap=lambda loader: loader):
    loader, seen = DirectLoader("a.h5ad", batch_size), []
    if resume:
        loader.load_state_dict(torch.load(f"{resume}/state"))
    for epoch in range(loader.state_dict()["epoch"], EPOCHS):
        loader.set_epoch(epoch)
        for batch in wrap(loader):
            seen.append(batch.rows.tolist())
            if len(seen) == SAVED_AT and RANK == 0:
                torch.save(loader.state_dict(), f"{folder}/state")
    return {"batches": seen}


def data_loader(*arguments):
    return plain(*arguments, wrap=lambda loader: DataLoader(Wrapped(loader), batch_size=None))


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.validations = torch.nn.Parameter(torch.ones(1)), [], []

    def configure_model(self):
        pass

    def training_step(self, batch):
        self.seen.append(batch.rows.tolist())
        return self.weight.sum()

    def on_validation_start(self):
        self.validations.append([])

    def validation_step(self, batch):
        self.validations[-1] += batch.rows.tolist()
        self.log("row", batch.rows.mean(), batch_size=float(len(batch.rows)), sync_dist=True)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # As a schedule of the learning rate asks for.
        return torch.optim.SGD(self.parameters(), lr=0)


def under_lightning(batch_size, folder, resume):
    model, saving = Recorder(), ModelCheckpoint(folder, "{step}", every_n_train_steps=SAVED_AT, save_top_k=-1)
    options = {"devices": WORLD_SIZE, "strategy": "ddp" if WORLD_SIZE > 1 else "auto", "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(max_epochs=EPOCHS, callbacks=[saving], **options, **QUIET)
    loaders = (DirectLoader("a.h5ad", batch_size) for _ in range(2))
    trainer.fit(model, *loaders, ckpt_path=resume and f"{resume}/step={SAVED_AT}.ckpt")
    return {"batches": model.seen, "mean": float(trainer.callback_metrics["row"]), "checks": len(model.validations)}


def under_accelerate(batch_size, folder, resume):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    loader, seen, gathered, steps = accelerator.prepare(DirectLoader("a.h5ad", batch_size)), [], [], []
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(resume)
    for epoch in range(loader.state_dict()["epoch"], EPOCHS):
        loader.set_epoch(epoch)
        gathered.clear()
        for batch in loader:
            seen.append(batch.rows.tolist())
            with accelerator.accumulate():
                steps += [len(seen)] * accelerator.sync_gradients
            gathered += accelerator.gather_for_metrics(torch.tensor(batch.rows)).tolist()
            if len(seen) == SAVED_AT:
                accelerator.save_state(folder)
    return {"batches": seen, "gathered": gathered, "steps": steps}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, labels):
        self.seen += [labels.tolist()] * self.training
        return {"loss": 0 * self.weight.sum() + labels.float().mean(), "logits": labels[:, None]}


def as_inputs(batch):
    return {"labels": torch.tensor(batch.rows)}


def under_transformers(batch_size, folder, resume, kind=DirectTrainer):
    options = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, num_train_epochs=EPOCHS, save_steps=SAVED_AT, **options)
    model, (train, validation) = Model(), (DirectLoader("a.h5ad", batch_size, transform=as_inputs) for _ in range(2))
    trainer = kind(model, arguments, train_dataset=train, eval_dataset=validation)
    trainer.train(resume and f"{resume}/checkpoint-{SAVED_AT}")
    predicted = trainer.predict(validation)
    return {"batches": model.seen, "gathered": predicted.label_ids.tolist(), "mean": predicted.metrics["test_loss"]}


def refusal(function, *arguments):
    try:
        function(*arguments)
    except InputError as error:
        return str(error)


def others():
    """What is particular to one front end."""

    class Own(transformers.Trainer):
        def get_train_dataloader(self):
            return self.train_dataset

    found = {
        kind.__name__: refusal(under_transformers, 10, "unused", None, kind) for kind in (transformers.Trainer, Own)
    }
    model = Recorder()
    if WORLD_SIZE == 1:
        options = {"val_check_interval": 4, "limit_val_batches": 2, "enable_checkpointing": False}
        lightning.Trainer(max_epochs=2, **options, **QUIET).fit(model, *(DirectLoader("a.h5ad", 10) for _ in range(2)))
        workers = DataLoader(Wrapped(DirectLoader("a.h5ad")), batch_size=None, num_workers=2)
        return found | {"validations": model.validations, "workers": refusal(list, workers)}
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    trainer = lightning.Trainer(max_epochs=1, devices=2, strategy=strategy, enable_checkpointing=False, **QUIET)
    trainer.fit(model, DirectLoader("a.h5ad", 10))
    prepared = Accelerator(cpu=True).prepare(DataLoader(Wrapped(DirectLoader("a.h5ad", transform=as_inputs))))
    found |= {"one_model": model.seen, "seeds": refusal(list, DirectLoader("a.h5ad", 7, seed=42 + RANK))}
    found["shared_twice"] = refusal(list, prepared) if RANK == 0 else None  # The other would wait for its batch.

    AcceleratorState._reset_state()
    Accelerator(cpu=True).state.parallelism_config = ParallelismConfig(tp_size=2)  # It sets that up only for GPUs.
    found["one_model_of_accelerate"] = [batch.rows.tolist() for batch in DirectLoader("a.h5ad", 10)]
    AcceleratorState._reset_state()

    shared_out = DirectLoader(DirectLoader("a.h5ad").atlas[::-1], 16, shuffle=False)
    pieces = [None] * WORLD_SIZE
    dist.all_gather_object(pieces, torch.cat([batch.x.to_dense() for batch in shared_out]))
    return found | {"predicted": torch.cat(pieces).tolist()}


def main():
    if WORLD_SIZE > 1:
        dist.init_process_group("gloo")
    runs = {"whole": (10, None), "resumed": (10, f"whole-{WORLD_SIZE}")}
    if WORLD_SIZE == 1:
        runs |= {"from_two": (10, "whole-2"), "larger": (27, "whole-1")}
    found = {}
    for front_end in (plain, data_loader, under_lightning, under_accelerate, under_transformers):
        for run, (batch_size, resume) in runs.items():
            name = front_end.__name__
            (folder := Path(name, f"{run}-{WORLD_SIZE}")).mkdir(parents=True, exist_ok=True)
            found[f"{name} {run}"] = front_end(batch_size, str(folder), resume and f"{name}/{resume}")
            AcceleratorState._reset_state(), GradientState._reset_state()
            if WORLD_SIZE > 1:
                dist.barrier()
    Path(f"{RANK}-of-{WORLD_SIZE}.json").write_text(json.dumps(found | others()))


if __name__ == "__main__":
    main()
    os._exit(0)  # gloo's threads sometimes abort Python as it ends.
