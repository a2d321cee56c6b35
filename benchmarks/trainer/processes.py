"""Runs each job in its own process: concurrently while they warm up, and one at a time while they are timed.

Importing transformers and TRL takes longer than many jobs, so the processes are forked from one that has
imported them. CUDA does not survive a fork, so that process must not have initialised it.
"""

from __future__ import annotations

import contextlib
import enum
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

Figures = dict[str, Any]


class State(enum.Enum):
    RUNNING = enum.auto()
    WAITING = enum.auto()  # for its turn
    FINISHED = enum.auto()


class Channel:
    """A job's end of the pipe to the scheduler."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def record(self, **figures: Any) -> None:
        """Sends figures to the scheduler, which keeps them even if the job fails later."""
        self._connection.send((State.RUNNING, figures))

    def wait_for_turn(self) -> None:
        """Blocks until this job has the GPU to itself. The other jobs stay idle until it ends."""
        self._connection.send((State.WAITING, {}))
        self._connection.recv()


class Job(NamedTuple):
    row: str
    contender: str
    work: Callable[[Channel], None]
    gib: float  # an estimate of its process's total GPU memory


class Machine(NamedTuple):
    card: str | None  # None without a CUDA device
    free_gib: float
    start_method: str


def _exit_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _serve(work: Callable[[Channel], None], connection: Connection) -> None:
    """The main function of a job's process."""
    os.setpgid(0, 0)  # so that a compiler's workers are killed with the job
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    failure = {}
    try:
        work(Channel(connection))
    except Exception as error:
        failure = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    connection.send((State.FINISHED, failure))
    connection.recv()  # freeing its memory would disturb the next job's turn, so it waits to be killed


@dataclass
class _Worker:
    """The scheduler's record of a job that has started."""

    job: Job
    process: Any
    connection: Connection
    deadline: float
    state: State = State.RUNNING
    figures: Figures = field(default_factory=dict)

    def receive(self) -> None:
        try:
            self.state, figures = self.connection.recv()
            self.figures.update(figures)
        except (EOFError, OSError):
            self.process.join(5)
            self.fail(f"its process ended with the code {self.process.exitcode}")

    def fail(self, error: str) -> None:
        self.state, self.figures["error"] = State.FINISHED, error
        _kill([self])

    def give_turn(self, limit: float) -> None:
        self.state, self.deadline = State.RUNNING, time.monotonic() + limit
        with contextlib.suppress(OSError):  # `receive` reports a process that has died
            self.connection.send(None)


def _start(job: Job, start_method: str, limit: float) -> _Worker:
    context: Any = multiprocessing.get_context(start_method)
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(job.work, theirs))
    process.start()
    theirs.close()
    return _Worker(job, process, ours, time.monotonic() + limit)


def _kill(workers: list[_Worker]) -> None:
    for worker in workers:
        if not worker.connection.closed:
            worker.connection.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.process.pid, signal.SIGKILL)
            worker.process.kill()  # it may not have its own group yet
    for worker in workers:
        worker.process.join(30)


def _advance(running: list[_Worker], limit: float) -> Iterator[tuple[Job, Figures]]:
    """Waits for a message or a deadline, and yields the jobs that have finished."""
    timeout = max(0.0, min(worker.deadline for worker in running) - time.monotonic())
    ready = wait([worker.connection for worker in running], timeout)
    for worker in running:
        if worker.connection in ready:
            worker.receive()
        elif time.monotonic() >= worker.deadline:
            worker.fail(f"it took longer than {limit:g} s")
        if worker.state is State.FINISHED:
            yield worker.job, worker.figures


def run(jobs: Iterable[Job], machine: Machine, limit: float) -> Iterator[tuple[Job, Figures]]:
    """Yields each job with its figures as it ends. The figures of a job that failed have an "error".

    A job starts as soon as there is GPU memory for it, but not between two timed turns, where the waiting
    jobs would be held up by its warm-up. It has `limit` seconds to ask for its turn, and as many for the
    turn.
    """
    pending, most = list(jobs), max(2, (os.cpu_count() or 1) // 2)
    workers: list[_Worker] = []

    def having(state: State) -> list[_Worker]:
        return [worker for worker in workers if worker.state is state]

    try:
        while pending or workers:
            for job in list(pending):
                needed = job.gib + sum(worker.job.gib for worker in workers)
                if not workers or (needed <= machine.free_gib and len(workers) < most):
                    pending.remove(job)
                    workers.append(_start(job, machine.start_method, limit))
            if running := having(State.RUNNING):
                yield from _advance(running, limit)
            else:
                for worker in having(State.WAITING):
                    worker.give_turn(limit)
                    while worker.state is State.RUNNING:
                        yield from _advance([worker], limit)
            _kill(having(State.FINISHED))
            workers = [worker for worker in workers if worker.state is not State.FINISHED]
    finally:
        _kill(workers)


def _record_gpu(channel: Channel) -> None:
    if torch.cuda.is_available():
        channel.record(card=torch.cuda.get_device_name(), free_gib=torch.cuda.mem_get_info()[0] / 2**30)
    else:
        channel.record(card=None, free_gib=float("inf"))


def find_machine() -> Machine:
    """Queries the GPU from a child process, so that this one does not initialise CUDA.

    If an import has done so already, the forked child fails, and jobs are spawned instead.
    """
    for start_method in ("fork", "spawn"):
        [(_, found)] = run([Job("", "", _record_gpu, 0)], Machine(None, 0, start_method), limit=120)
        if "error" not in found:
            return Machine(found["card"], found["free_gib"], start_method)
        print(f"A process started by {start_method} failed: {found['error']}", flush=True)
    raise RuntimeError("no process could be started")
