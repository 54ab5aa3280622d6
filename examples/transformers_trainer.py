"""Train a small BERT to tell cell types from each cell's most expressed genes, under transformers' Trainer.

    python transformers_trainer.py 'atlas/*.h5ad'
    torchrun --nproc-per-node 2 transformers_trainer.py 'atlas/*.h5ad'

It writes checkpoints/, and at the end classifier/. Run again, on any number of ranks, it goes on where it stopped.
"""

import sys
from pathlib import Path

import torch
from transformers import BertConfig, BertForSequenceClassification, TrainingArguments

from bench.direct import DirectLoader
from bench.direct.trainers.transformers import DirectTrainer

LABEL, LENGTH, EPOCHS, STEPS_BETWEEN_CHECKPOINTS = "cell_type", 16, 3, 4


def as_inputs(batch):
    """The token 0 pads, and the label -100 is transformers' own for a missing one."""
    values, genes = batch.x.topk(LENGTH)
    labels = batch.labels.masked_fill(batch.labels < 0, -100)
    return {"input_ids": (genes + 1) * (values > 0), "attention_mask": (values > 0).long(), "labels": labels}


def accuracy(predicted):
    known = predicted.label_ids >= 0
    return {
        "accuracy": (predicted.predictions.argmax(axis=1) == predicted.label_ids)[known].mean(),
        "cells": known.sum(),
    }


arguments = TrainingArguments(
    "checkpoints",
    num_train_epochs=EPOCHS,
    learning_rate=3e-3,
    save_steps=STEPS_BETWEEN_CHECKPOINTS,
    save_total_limit=2,
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
)
loader = DirectLoader(sys.argv[1], batch_size=64, label=LABEL, dense=True, device=arguments.device, transform=as_inputs)
train, validation = loader.split(0.9, 0.1)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
config = BertConfig(vocab_size=loader.shape[1] + 1, id2label=dict(enumerate(loader.categories)), **sizes)
torch.manual_seed(0)
trainer = DirectTrainer(
    BertForSequenceClassification(config),
    arguments,
    train_dataset=train,
    eval_dataset=validation,
    compute_metrics=accuracy,
)
trainer.train(resume_from_checkpoint=any(Path("checkpoints").glob("checkpoint-*")))
trainer.save_metrics("eval", trainer.evaluate())
trainer.save_model("classifier")
del trainer  # It holds the process group too. If gloo's threads outlive the script, they can abort it as it ends.
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
