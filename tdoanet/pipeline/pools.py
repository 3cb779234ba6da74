"""The places where tasks run: the calling thread, other threads, processes, or a Dask cluster.

A task is many small operations, and cores that share each one mostly wait for each other. So every worker takes whole
tasks, with torch on one thread, which also makes its sums independent of the number of cores.
"""

import gc
import io
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import polars as pl
import torch

log = logging.getLogger(__name__)

Work = Callable[[Any], pl.DataFrame]
Wait = Callable[[], pl.DataFrame]  # blocks until a task is done, and gives its rows
Message = tuple[str, int, str]  # the logger's name, the level and the text

THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS")
START_SECONDS = 3  # about what a process takes to import torch, and that processes must win back
TRIAL_SECONDS = 2  # The pace of a run is measured over this time.
CONNECT_SECONDS = 20  # A scheduler must answer within this time.
RECOUNT_SECONDS = 5  # between counts of a cluster's workers, which come and go

_worker = threading.local()


class Pool(AbstractContextManager):
    """Runs each task in the calling thread. ``width`` is how many run elsewhere at once."""

    width = 0

    def __init__(self, work: Work) -> None:
        self.work, self.cleanup, self.said = work, ExitStack(), set[Message]()

    def submit(self, task: Any) -> Wait:
        return partial(self.work, task)

    def progressed(self, share: float) -> None:
        """Be told what share of the run is done."""

    def __exit__(self, *_: object) -> None:
        self.cleanup.close()

    def _unpack(self, rows: pl.DataFrame, messages: list[Message]) -> pl.DataFrame:
        for name, level, text in messages:
            if (name, level, text) not in self.said:  # every worker meets the same damaged file
                self.said.add((name, level, text))
                logging.getLogger(name).log(level, text)
        return rows


class Threads(Pool):
    """Threads start at once, but take turns to run Python."""

    def __init__(self, work: Work, count: int) -> None:
        super().__init__(work)
        self.width = count
        self.threads = ThreadPoolExecutor(count, initializer=_use_one_thread)
        # A thread's setting is its own, but also becomes the default of threads that start later.
        self.cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        self.cleanup.callback(self.threads.shutdown, cancel_futures=True)

    def submit(self, task: Any) -> Wait:
        return self.threads.submit(self.work, task).result


class Processes(Pool):
    def __init__(self, work: Work, count: int) -> None:
        import loky

        super().__init__(work)
        self.width = count
        lifeline, _ = map(self.cleanup.enter_context, multiprocessing.Pipe(duplex=False))
        # Unlike the standard library's, these processes do not run the caller's script again. They would be restarted
        # for growing by 300 MB, which one batch of audio does.
        limits = dict.fromkeys(THREAD_LIMITS, "1") | {"LOKY_MAX_MEMORY_LEAK_SIZE": str(2**40)}
        self.processes = loky.ProcessPoolExecutor(
            count, initializer=_start_process, initargs=(_pack(work), str(Path.cwd()), lifeline), env=limits
        )
        self.cleanup.callback(self.processes.shutdown, kill_workers=True)
        self.started: Future[int] = self.processes.submit(os.getpid)

    def submit(self, task: Any) -> Wait:
        with _reporting_deaths():
            future = self.processes.submit(_perform, task)
        return _reporting_deaths()(lambda: self._unpack(*future.result()))


class ThreadsThenProcesses(Threads):
    """Threads, until their waits for each other would cost the rest of the run more than starting processes does."""

    def __init__(self, work: Work, count: int) -> None:
        super().__init__(work, count)
        self.trial: tuple[float, float, float] | None = None  # the time, CPU time and share done at its start
        self.is_worthwhile = False
        self.processes: Processes | None = None

    def submit(self, task: Any) -> Wait:
        if self.is_worthwhile and not self.processes:  # here, since after the last task they would be of no use
            self.processes = self.cleanup.enter_context(Processes(self.work, self.width))
        if self.processes and self.processes.started.done():
            return self.processes.submit(task)
        return super().submit(task)

    def progressed(self, share: float) -> None:
        now = time.monotonic(), time.process_time(), share
        self.trial = self.trial or now
        elapsed, busy, gained = (end - start for start, end in zip(self.trial, now, strict=True))
        if elapsed >= TRIAL_SECONDS and self.width > 1:
            self.trial, idle = now, elapsed - busy / self.width
            self.is_worthwhile = idle * (1 - share) > START_SECONDS * gained


class Cluster(Pool):
    """The workers of a Dask scheduler, which gives a lost worker's tasks to the others."""

    def __init__(self, work: Work, address: str) -> None:
        import distributed

        super().__init__(work)
        try:
            client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ValueError(f"Cannot reach a Dask scheduler at {address}: {error}. Start it first.") from error
        self.client, self.address = self.cleanup.enter_context(client), address
        # As the result of a task, unlike scattered data, the work outlives the workers that hold it.
        self.packed = client.submit(bytes, _pack(work, is_remote=True), pure=False)
        self.release, self.counted = version("tdoanet"), -float("inf")
        self.progressed(0)
        if not client.nthreads():
            log.info(f"Waiting for workers to join {address}.")

    def submit(self, task: Any) -> Wait:
        with self._reporting_losses():
            arguments = self.release, self.packed.key, self.packed, str(Path.cwd()), _pack(task, is_remote=True)
            future = self.client.submit(_perform_remotely, *arguments, pure=False)
        return self._reporting_losses()(lambda: self._unpack(*future.result()))

    def progressed(self, share: float) -> None:
        if time.monotonic() > self.counted + RECOUNT_SECONDS:
            with self._reporting_losses():
                self.width, self.counted = max(1, sum(self.client.nthreads().values())), time.monotonic()

    @contextmanager
    def _reporting_losses(self) -> Iterator[None]:
        import distributed

        try:
            yield
        except distributed.KilledWorker as error:
            raise OSError("One task killed several workers. Give each more memory, and add --resume.") from error
        except Exception as error:
            # A request can meet the closed connection, or time out on it, before the client's status shows the loss.
            is_closed = any(isinstance(each, distributed.comm.CommClosedError) for each in (error, error.__cause__))
            if is_closed or isinstance(error, CancelledError) or self.client.status != "running":
                raise OSError(f"Lost the scheduler at {self.address}. Start it again, and add --resume.") from error
            raise


def usable_cores() -> int:
    """The cores that this process may use, within the limits of a container or a batch job."""
    import loky

    return loky.cpu_count()


@contextmanager
def _reporting_deaths() -> Iterator[None]:
    import loky

    try:
        yield
    except loky.process_executor.TerminatedWorkerError as error:
        raise OSError("A worker was killed, perhaps for lack of memory. Give fewer --workers, and --resume.") from error


def _pack(value: object, is_remote: bool = False) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: object) -> Any:
            if is_remote and isinstance(item, Path):  # a cluster's workers have working folders of their own
                return Path, (str(item.absolute()),)
            return super().reducer_override(item)

    Pickler(packed := io.BytesIO()).dump(value)
    return packed.getvalue()


def _use_one_thread() -> None:
    torch.get_num_threads()  # a thread's first call to torch resets its count, so that call must come first
    torch.set_num_threads(1)


def _install(packed: bytes, folder: str) -> None:
    if folder not in sys.path:  # the command's working folder, which holds the class of a user's own network
        sys.path.append(folder)
    _use_one_thread()
    _worker.work = pickle.loads(packed)


def _start_process(packed: bytes, folder: str, lifeline: Connection) -> None:
    def exit_with_parent() -> None:
        wait([lifeline])
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and is the parent's to handle
    _install(packed, folder)
    gc.freeze()


def _perform(task: Any) -> tuple[pl.DataFrame, list[Message]]:
    """The task's rows, and what the package logged meanwhile in a process where nobody would see it."""
    messages: list[Message] = []
    thread, package = threading.get_ident(), logging.getLogger("tdoanet")

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread:
                messages.append((record.name, record.levelno, record.getMessage()))

    package.addHandler(collector := Collector())
    try:
        return _worker.work(task), messages
    finally:
        package.removeHandler(collector)


def _perform_remotely(
    release: str, key: str, packed: bytes, folder: str, task: bytes
) -> tuple[pl.DataFrame, list[Message]]:
    if getattr(_worker, "key", None) != key:
        if (own := version("tdoanet")) != release:
            raise ValueError(f"A worker has tdoanet {own}, and this is {release}. Install the same on all.")
        _install(packed, folder)
        _worker.key = key
    return _perform(pickle.loads(task))
