"""Train a classifier on several ranks. If it is stopped, the same command goes on from its last checkpoint.

    torchrun --nproc-per-node 2 ranks_torchrun.py 'atlas/*.h5ad'

It writes checkpoint.pt, and at the end classifier.pt.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # If torch imports this later, it holds on to the process group for good.

from bench.direct import DirectLoader

LABEL, EPOCHS, STEPS_BETWEEN_CHECKPOINTS = "cell_type", 3, 4
CHECKPOINT = Path("checkpoint.pt")

on_gpu = torch.cuda.is_available()
device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu"
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
loader = DirectLoader(sys.argv[1], batch_size=128, label=LABEL, dense=True, device=device)  # It finds its rank.
torch.manual_seed(0)
linear = torch.nn.Linear(loader.shape[1], len(loader.categories)).to(device)
optimizer = torch.optim.Adam(linear.parameters(), lr=0.02)
saved = {"model": linear, "optimizer": optimizer, "loader": loader}
if CHECKPOINT.exists():
    for name, state in torch.load(CHECKPOINT, map_location="cpu").items():
        saved[name].load_state_dict(state)
model = torch.nn.parallel.DistributedDataParallel(linear)

for epoch in range(loader.state_dict()["epoch"], EPOCHS):
    loader.set_epoch(epoch)  # This keeps a position that was loaded for the same epoch.
    for step, batch in enumerate(loader, 1):
        loss = torch.nn.functional.cross_entropy(model(batch.x.log1p()), batch.labels, ignore_index=-1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % STEPS_BETWEEN_CHECKPOINTS == 0 and dist.get_rank() == 0:  # One rank's state serves them all.
            torch.save({name: own.state_dict() for name, own in saved.items()}, "checkpoint.partial")
            Path("checkpoint.partial").replace(CHECKPOINT)

if dist.get_rank() == 0:
    torch.save(
        {"model": linear.state_dict(), "genes": list(loader.var_names), "labels": loader.categories}, "classifier.pt"
    )
del model  # It holds the process group too. If gloo's threads outlive the script, they can abort it as it ends.
dist.destroy_process_group()
