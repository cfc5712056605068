"""DDP over Gloo, whose rank 1 fails in the way that the argument names.

Each rank writes its flight recorder to `pickled` and `json` soon after that step has begun.
"""

import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.utils.data import DataLoader

rank = int(os.environ["RANK"])
fault = sys.argv[1] if rank == 1 else ""


def dump() -> None:
    for folder, content in ("pickled", c10d._dump_fr_trace()), ("json", c10d._dump_fr_trace_json()):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, f"trace_{rank}").write_bytes(content)


def sum_losses(size: int) -> None:
    dist.all_reduce(torch.ones(size))


if fault == "interface":
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
for _ in range(3):
    model(torch.ones(8)).sum().backward()
    sum_losses(64)
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
dumper = threading.Timer(1, dump)
dumper.start()
if fault == "shm":
    list(DataLoader([torch.ones(1 << 20)], num_workers=1))
elif fault == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
elif fault == "raises":
    raise ValueError("a bad sample")
elif fault == "skips":
    time.sleep(600)
elif fault == "other-call":
    dist.broadcast(torch.ones(64), 0)
sum_losses(4096 if fault == "size" else 64)
dumper.join()
print(f"rank {rank} is done")
