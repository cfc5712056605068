"""DDP over Gloo, with a fault that `support/late_job.rs` turns on and off in the file `plan`.

Its arguments are the ranks' CPUs, a bucket's megabytes and the batch size.
"""

import gc
import mmap
import os
import struct
import sys
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

SLEEP, COMPUTE, COLLECT, LOADER = 1, 2, 3, 4
IN_TURN = -1
COUNT_AT = 32

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
cpus = [int(cpu) for cpu in sys.argv[1].split(",")]
os.sched_setaffinity(0, {cpus[rank % len(cpus)]})
with open("plan", "r+b") as file:
    plan = mmap.mmap(file.fileno(), 0)


def delay_s(fault: int, iteration: int) -> float:
    planned, victim, delay_us, every = struct.unpack_from("4q", plan)
    if planned != fault or iteration % every:
        return 0.0
    victim = iteration // every % ranks if victim == IN_TURN else victim
    return delay_us / 1e6 if victim == rank else 0.0


class Samples(IterableDataset):
    def __iter__(self) -> Iterator[torch.Tensor]:
        iteration = 0
        while True:
            if seconds := delay_s(LOADER, iteration):
                time.sleep(seconds)
            yield torch.ones(int(sys.argv[3]), 256)
            iteration += 1


torch.set_num_threads(1)
dist.init_process_group("gloo")
layers = [torch.nn.Linear(256, 256) for _ in range(4)]
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(*layers), bucket_cap_mb=float(sys.argv[2])
)
optimiser = torch.optim.SGD(model.parameters(), lr=1e-6)
gc.freeze()
garbage = [[n] for n in range(2000)]
for iteration, batch in enumerate(DataLoader(Samples(), batch_size=None)):
    if seconds := delay_s(SLEEP, iteration):
        time.sleep(seconds)
    for fault, work in (COMPUTE, lambda: sum(range(100))), (COLLECT, gc.collect):
        until = time.monotonic() + delay_s(fault, iteration)
        while time.monotonic() < until:
            work()
    optimiser.zero_grad()
    try:
        model(batch).mean().backward()
    except RuntimeError:
        sys.exit("caught the error of a peer that died")
    optimiser.step()
    if rank == 0:
        struct.pack_into("q", plan, COUNT_AT, iteration)
