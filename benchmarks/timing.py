"""What every benchmark shares: a result row and a fair stopwatch."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

Result = TypeVar("Result")


@dataclass(frozen=True)
class Row:
    """One job, timed for tdoanet and for a peer in the same run. Times are seconds for one unit of the job."""

    job: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    target: float | None = None  # the least acceptable theirs / ours
    note: str = ""

    def markdown(self) -> str:
        cells = [self.job, duration(self.ours), self.peer, "", "", "", self.note]
        if self.theirs is not None:
            cells[3:5] = duration(self.theirs), f"{self.theirs / self.ours:.3g}×"
            if self.target is not None:
                cells[5] = f"{self.target:.3g}×{'' if self.theirs / self.ours >= self.target else ', **missed**'}"
        return f"| {' | '.join(cells)} |"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def on_threads(threads: int, call: Callable[[], Result]) -> Result:
    """``call()``, with torch on this many threads while it runs."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return call()
    finally:
        torch.set_num_threads(before)


def best_times(*calls: Callable[[], object], seconds: float = 1.0, rounds: int = 2) -> list[float]:
    """Each call's shortest time. The calls take turns for about ``seconds``, so a busy spell hits them alike."""
    best = [float("inf")] * len(calls)
    deadline = time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < deadline:
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            best[index] = min(best[index], time.perf_counter() - start)
        rounds -= 1
    return best
