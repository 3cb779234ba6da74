"""A run is an ordered sequence of tasks, each of which reads its own audio and gives its rows."""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import polars as pl
import torch
from tqdm import tqdm

from tdoanet.pipeline import pools
from tdoanet.pipeline.journal import Journal, describe
from tdoanet.pipeline.output import Output

Results = Iterator[tuple[Any, pl.DataFrame]]

AUTO_WORKERS = 8  # the most that are started unasked, as each takes about half a gigabyte
WORKERS_PER_CORE = 8  # more than this is a slip of the hand, which would use up the memory
# Tasks handed out for each worker. Rows are written in order, so a slow task holds back no more than these.
TASKS_AHEAD = 4


@dataclass(frozen=True)
class Runner:
    """Where a command's tasks run, and whether an interrupted run goes on. The flags are checked on creation.

    ``workers`` is None for the calling thread with torch as it stands, a number of processes, or "auto".
    """

    out: Output
    workers: int | str | None = None
    scheduler: str | None = None
    resume: bool = False
    device: str | torch.device = "cpu"

    def __post_init__(self) -> None:
        if self.workers not in (None, "auto"):
            most = WORKERS_PER_CORE * (os.cpu_count() or 1)
            if not isinstance(self.workers, int) or not 1 <= self.workers <= most:
                raise ValueError(f"--workers must be auto or from 1 to {most} on this machine, got {self.workers!r}.")
            if self.scheduler is not None:
                raise ValueError("Give --workers or --scheduler, not both.")
        if self.scheduler is not None and not self.scheduler.strip():
            raise ValueError("--scheduler is empty. Give the scheduler's address, as in tcp://node1:8786.")
        if self.scheduler and not find_spec("distributed"):
            raise ValueError('--scheduler needs the dask extra. Run: pip install "tdoanet[dask]"')
        if self.resume and not self._is_resumable:
            raise ValueError("--resume needs the file that the interrupted run was writing: give -o FILE.")

    @contextmanager
    def run(
        self,
        work: pools.Work,
        tasks: Iterable[Any],
        *,
        total: float,
        unit: str,
        size: Callable[[Any], float] = len,
        inputs: Iterable[object],
        options: Mapping[str, object],
    ) -> Iterator[Results]:
        """Each task with its rows, ``work(task)``, in order. Write the output inside this context.

        ``work`` and the tasks must pickle, and follow from the ``inputs`` and ``options`` alone. Several threads
        may call ``work`` at once. The rows of tasks that an interrupted run finished come from its journal.
        ``size(task)`` is a task's share of ``total``.
        """
        with ExitStack() as stack:
            journal = None
            if self.out.file and self._is_resumable:
                run = describe(inputs, options, self.out.file.parent)
                journal = stack.enter_context(Journal.open(self.out.file, run, self.resume))

            def results() -> Generator[tuple[Any, pl.DataFrame]]:
                remaining, left = iter(tasks), total
                if journal and self.resume:
                    for rows, task in zip(journal.replay(), remaining, strict=False):
                        left -= size(task)
                        yield task, rows
                with progress_bar(left, unit) as progress, self._pool(work) as pool:
                    done = 0.0
                    for task, rows in _in_order(pool, remaining):
                        if journal:
                            journal.add(rows)
                        yield task, rows
                        done += size(task)
                        progress.update(size(task))
                        pool.progressed(done / left if left > 0 else 1)

            yield stack.enter_context(closing(results()))

    @property
    def _is_resumable(self) -> bool:
        return self.out.file is not None and (self.out.file.is_file() or not self.out.file.exists())

    def _pool(self, work: pools.Work) -> pools.Pool:
        if self.scheduler:
            return pools.Cluster(work, self.scheduler)
        if isinstance(self.workers, int) and self.workers > 1:
            return pools.Processes(work, self.workers)
        if self.workers is None or torch.get_num_threads() == 1 or torch.device(self.device).type != "cpu":
            return pools.Pool(work)
        if self.workers == 1:
            return pools.Threads(work, 1)
        return pools.ThreadsThenProcesses(work, min(torch.get_num_threads(), pools.usable_cores(), AUTO_WORKERS))


def _in_order(pool: pools.Pool, tasks: Iterator[Any]) -> Results:
    pending: deque[tuple[Any, Callable[[], pl.DataFrame]]] = deque()
    for task in tasks:
        pending.append((task, pool.submit(task)))
        while len(pending) >= max(1, TASKS_AHEAD * pool.width):
            oldest, wait = pending.popleft()
            yield oldest, wait()
    while pending:
        oldest, wait = pending.popleft()
        yield oldest, wait()


def progress_bar(total: float | None, unit: str) -> tqdm:
    """A bar on standard error for runs of over two seconds. In a log file it is redrawn every five seconds."""
    interval = 0.2 if sys.stderr.isatty() else 5
    return tqdm(total=total, unit=unit, delay=2, mininterval=interval, leave=False, disable=total is None)
