"""As ranks_torchrun.py, under Accelerate.

    accelerate launch --multi_gpu --num_processes 2 ranks_accelerate.py 'atlas/*.h5ad'
    ACCELERATE_USE_CPU=true torchrun --nproc-per-node 2 ranks_accelerate.py 'atlas/*.h5ad'    without GPUs

It writes checkpoints/, and at the end classifier.pt.
"""

import shutil
import sys
from pathlib import Path

import torch
import torch.distributed.nn  # If torch imports this later, it holds on to the process group for good.
from accelerate import Accelerator

from bench.direct import DirectLoader

LABEL, EPOCHS, STEPS_BETWEEN_CHECKPOINTS = "cell_type", 3, 4

accelerator = Accelerator()
# The loader takes its own share of the rows, and brings it to the device. So it does not go through `prepare`.
loader = DirectLoader(sys.argv[1], batch_size=128, label=LABEL, dense=True, device=accelerator.device)
torch.manual_seed(0)
linear = torch.nn.Linear(loader.shape[1], len(loader.categories))
model, optimizer = accelerator.prepare(linear, torch.optim.Adam(linear.parameters(), lr=0.02))
accelerator.register_for_checkpointing(loader)
if checkpoints := sorted(Path("checkpoints").glob("step-*")):
    accelerator.load_state(checkpoints[-1])

for epoch in range(loader.state_dict()["epoch"], EPOCHS):
    loader.set_epoch(epoch)  # This keeps a position that was loaded for the same epoch.
    for step, batch in enumerate(loader, 1):
        loss = torch.nn.functional.cross_entropy(model(batch.x.log1p()), batch.labels, ignore_index=-1)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        if step % STEPS_BETWEEN_CHECKPOINTS == 0:
            accelerator.save_state("checkpoints/partial")
            accelerator.wait_for_everyone()
            if accelerator.is_main_process:
                older = list(Path("checkpoints").glob("step-*"))
                Path("checkpoints/partial").rename(f"checkpoints/step-{epoch:04}-{loader.state_dict()['batches']:09}")
                for folder in older:
                    shutil.rmtree(folder)
            accelerator.wait_for_everyone()

accelerator.save(
    {"model": linear.state_dict(), "genes": list(loader.var_names), "labels": loader.categories}, "classifier.pt"
)
del model  # It holds the process group too. If gloo's threads outlive the script, they can abort it as it ends.
accelerator.free_memory()
accelerator.end_training()
