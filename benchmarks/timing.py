"""What every benchmark shares: a result row and a fair stopwatch."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Row:
    """One job, timed for tdoanet and for a peer in the same run. Times are seconds for one unit of the job."""

    job: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    target: float | None = None  # the least acceptable theirs / ours
    note: str = ""


def best_times(*calls: Callable[[], object], seconds: float = 1.0) -> list[float]:
    """Each call's shortest time. The calls take turns for about ``seconds``, so a busy spell hits them alike."""
    best = [float("inf")] * len(calls)
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 2 or time.perf_counter() < deadline:
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            best[index] = min(best[index], time.perf_counter() - start)
        rounds += 1
    return best
