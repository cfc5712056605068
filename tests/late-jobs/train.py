"""The README's job. Rank 0 alone collects garbage now and then."""

import gc
import sys
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
layers = [torch.nn.Linear(512, 512) for _ in range(4)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimiser = torch.optim.SGD(model.parameters(), lr=1e-6)
if "--freeze" in sys.argv:
    gc.freeze()


def train_step(step: int) -> None:
    optimiser.zero_grad()
    model(torch.ones(512, 512)).mean().backward()
    optimiser.step()
    if dist.get_rank() == 0 and step % 10 == 0:
        gc.collect()


for step in range(1_000_000):
    train_step(step)
    if step == 10:
        Path("ready").touch()
