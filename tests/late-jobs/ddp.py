"""DDP over Gloo, with the faults of `faults.py`.

Its arguments are the ranks' CPUs, a bucket's megabytes, the batch size, and any loader's workers.
"""

import gc
import itertools
import sys
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import faults


def fetch(iteration: int) -> torch.Tensor:
    fault, seconds = faults.due(iteration)
    if fault == faults.LOADER:
        time.sleep(seconds)
    return torch.ones(int(sys.argv[3]), 256)


class Samples(IterableDataset):
    def __iter__(self) -> Iterator[torch.Tensor]:
        return map(fetch, itertools.count())


torch.set_num_threads(1)
dist.init_process_group("gloo")
layers = [torch.nn.Linear(256, 256) for _ in range(4)]
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(*layers), bucket_cap_mb=float(sys.argv[2])
)
optimiser = torch.optim.SGD(model.parameters(), lr=1e-6)
gc.freeze()
garbage = [[n] for n in range(2000)]
loader = DataLoader(Samples(), batch_size=None, num_workers=len(sys.argv[4:]))
began = time.monotonic()
# This gradient comes last, and then the rank only waits for the others.
layers[0].weight.register_hook(lambda _: faults.count_work(iteration, time.monotonic() - began))
for iteration, batch in enumerate(loader):
    fault, seconds = faults.due(iteration)
    if act := faults.ACTS.get(fault):
        act(seconds)
    elif fault == faults.OTHER_CALL:
        dist.barrier()
    optimiser.zero_grad()
    try:
        model(batch).mean().backward()
    except RuntimeError:
        sys.exit("caught the error of a peer that died")
    began = time.monotonic()
    # The mean of 256 outputs changes so with each of the last biases.
    assert abs(256 * layers[-1].bias.grad[0].item() - 1) < 1e-3
    optimiser.step()
    faults.count(iteration)
