"""The faults of the Python jobs, which `support/late_job.rs` switches in the file `plan`."""

import contextlib
import ctypes
import gc
import mmap
import os
import select
import socket
import struct
import sys
import threading
import time

SLEEP, COMPUTE, COLLECT, LOADER = 1, 2, 3, 4
IO, LOCK, OTHER_CALL, CUT_OFF, END = 7, 8, 9, 11, 12
IN_TURN, ALL = -1, -2
COUNT_AT, WORK_AT = 32, 40
KEPT_ITERATIONS = 4096
SO_ATTACH_FILTER = 26

rank = int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
ranks = int(os.environ.get("WORLD_SIZE") or os.environ["OMPI_COMM_WORLD_SIZE"])
cpus = [int(cpu) for cpu in sys.argv[1].split(",")]
os.sched_setaffinity(0, {cpus[rank % len(cpus)]})
with open("plan", "r+b") as file:
    plan = mmap.mmap(file.fileno(), 0)
silent_pipe, _ = os.pipe()
held = threading.Lock()
held.acquire()


def due(iteration: int) -> tuple[int, float]:
    """This rank's fault, or 0, and its seconds."""
    fault, victim, delay_us, every = struct.unpack_from("4q", plan)
    if not fault or iteration % every:
        return 0, 0.0
    victim = iteration // every % ranks if victim == IN_TURN else victim
    return (fault, delay_us / 1e6) if victim in (rank, ALL) else (0, 0.0)


def count(iteration: int) -> None:
    if rank == 0:
        struct.pack_into("q", plan, COUNT_AT, iteration)


def count_work(iteration: int, seconds: float) -> None:
    """Equal work takes unequal times on a shared machine's cores."""
    place = iteration % KEPT_ITERATIONS * ranks + rank
    if WORK_AT + 8 * place < len(plan):
        struct.pack_into("d", plan, WORK_AT + 8 * place, seconds)


def doze(seconds: float) -> None:
    time.sleep(seconds)


def dawdle(seconds: float) -> None:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        sum(range(100))


def tidy(seconds: float) -> None:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        gc.collect()


def listen(seconds: float) -> None:
    select.select([silent_pipe], [], [], seconds)


def knock(seconds: float) -> None:
    held.acquire(timeout=seconds)


def cut_off(_: float) -> None:
    """Every socket drops all that comes in."""
    drop = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(drop))
    for descriptor in range(3, 256):
        with contextlib.suppress(OSError):
            borrowed = socket.socket(fileno=descriptor)
            borrowed.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)
            borrowed.detach()


def end(seconds: float) -> None:
    """As a loader's worker would, a child keeps its sockets open. Gloo then sees no error."""
    if os.fork() == 0:
        time.sleep(seconds)
    os._exit(0)


ACTS = {
    SLEEP: doze,
    COMPUTE: dawdle,
    COLLECT: tidy,
    IO: listen,
    LOCK: knock,
    CUT_OFF: cut_off,
    END: end,
}
