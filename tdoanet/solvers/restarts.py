"""The slow path: more starts and other sets of inliers. Each stage takes only the events that are still in doubt."""

from torch import Tensor

from tdoanet.solvers import outliers
from tdoanet.solvers.algebra import inverse, join, pick, take, where_true
from tdoanet.solvers.candidates import Candidates, fit_from, fit_without, winners
from tdoanet.solvers.curvature import Minima, at_an_edge, conclude
from tdoanet.solvers.initial_guesses import scattered
from tdoanet.solvers.noise import DECISIVE, Noise
from tdoanet.solvers.problem import Problem

ROUNDS = 6  # of rejection, at most; each may take several sensors
# Radii of noise, beyond what was stated, from which a fit may lie in the wrong valley or hide several outliers.
GROSS = 0.01


class Restarts:
    """The candidates found so far for a batch of events, and the best of each."""

    def __init__(self, problem: Problem, noise: Noise, first: Candidates) -> None:
        self.problem, self.noise, self.first, self.pool, self.best = problem, noise, first, first, first

    def run(self, screening: outliers.Screening, other_root: Tensor, its_bound: Tensor, start: Tensor | None) -> Minima:
        """``its_bound`` is a lower bound on the score that the closed form's ``other_root`` could reach."""
        problem, first = self.problem, self.first
        if problem.precision is not None:  # the closed form assumes one clock
            self._restart(problem.has_several_clocks(), scattered(problem), first.rejected)
        # Outliers come first: once they are gone, most other starts cannot compete.
        self._reject(first.event, screening if problem.precision is None else None)

        before = self.best.rejected
        self._restart(its_bound < self.best.score + DECISIVE, other_root, first.rejected)
        if start is not None:
            self._restart(first.spare >= 0, start, self.best.rejected)
            self._restart(first.spare >= 2, start, outliers.consensus(problem, start)[0])
        # Two outliers can pull a fit until others look guilty. With under 4 to spare, only one may be rejected.
        event = where_true((self._misfit() | (self.best.rejected.sum(0) > 1)) & (problem.spare >= 4))
        if event.shape[0]:
            self._add(fit_without(problem, self.noise, event, outliers.least_median(problem, event), self.best))
        self._reject(self._changed(before))

        edge = at_an_edge(problem, self.best, conclude(problem, self.noise, self.pool, self.best).curvature)
        self._restart(edge, scattered(problem), self.best.rejected)
        return self._finish()

    def _add(self, more: Candidates | None) -> None:
        if more is not None:
            self.pool = join([self.pool, more])
            self.best = winners(self.problem, join([self.best, more]))

    def _changed(self, rejected: Tensor) -> Tensor:
        return where_true((self.best.rejected != rejected).any(0))

    def _misfit(self) -> Tensor:
        return self.noise.misfit(self.best.cost, self.best.spare, self.problem.variance(), GROSS)

    def _restart(self, chosen: Tensor, starts: Tensor, rejected: Tensor) -> None:
        """Fit the chosen events from ``(dims, events)`` or ``(starts, dims, events)``."""
        event = where_true(chosen)
        if event.shape[0]:
            starts = pick(starts, event).view(-1, self.problem.dims, event.shape[0])
            self._add(fit_from(self.problem, self.noise, event, pick(rejected, event), starts))

    def _reject(self, event: Tensor, screening: outliers.Screening | None = None) -> None:
        """Leave out more sensors, for as long as that makes the events likelier."""
        for _ in range(ROUNDS):
            if event.shape[0] == 0:
                return
            whole, best, before = take(self.problem, event), take(self.best, event), self.best.rejected
            if screening is None:
                kept = whole.without(best.rejected)
                local = kept.linearise(best.position)
                screening = outliers.screen(kept, self.noise, best, local, inverse(local.information))
            index, rejected = outliers.removals(whole, best, screening, self._misfit()[event])
            if index.shape[0]:
                self._add(fit_without(self.problem, self.noise, event[index], rejected, self.best))
            event, screening = self._changed(before), None

    def _finish(self) -> Minima:
        """Drop the candidates that cannot matter, and take the rest all the way to their minima."""
        alive = self.pool.score <= self.best.score[self.pool.event] + DECISIVE
        pool, rough = (
            take(self.pool, where_true(alive & mask)) for mask in (self.pool.converged, ~self.pool.converged)
        )
        if rough.event.shape[0]:
            starts = rough.position.unsqueeze(0)
            pool = join([pool, fit_from(self.problem, self.noise, rough.event, rough.rejected, starts, rough=False)])
        return conclude(self.problem, self.noise, pool, winners(self.problem, pool))
