"""An MPI job that any Python can run, with the faults of `faults.py`. Its argument is the CPUs.

`ODD_NAME` renames the function that sleeps, and its file.
"""

import ctypes
import itertools
import os
import time

import faults

if name := os.environ.get("ODD_NAME"):
    code = faults.doze.__code__
    faults.doze.__code__ = code.replace(co_qualname=name, co_filename=f"/{name}.py")
mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
world = ctypes.byref(ctypes.c_char.in_dll(mpi, "ompi_mpi_comm_world"))
garbage = [[n] for n in range(100_000)]


def étape(iteration: int) -> None:
    fault, seconds = faults.due(iteration)
    if act := faults.ACTS.get(fault):
        act(seconds)
    until = time.monotonic() + 0.003
    while time.monotonic() < until:
        pass
    mpi.MPI_Barrier(world)


mpi.MPI_Init(None, None)
for iteration in itertools.count():
    étape(iteration)
    faults.count(iteration)
