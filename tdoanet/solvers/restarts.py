"""The slow path: more starts and other sets of inliers. Each stage takes only the events that are still in doubt."""

import torch
from torch import Tensor

from tdoanet.solvers import outliers
from tdoanet.solvers.algebra import dot, inverse, join, pick, take, where_true
from tdoanet.solvers.candidates import Candidates, fit_from, fit_without, winners
from tdoanet.solvers.curvature import Minima, at_an_edge, conclude
from tdoanet.solvers.initial_guesses import plane, scattered
from tdoanet.solvers.noise import DECISIVE, Noise
from tdoanet.solvers.problem import Problem

ROUNDS = 6  # of rejection; each may take several sensors
IMPROVEMENT = 0.5  # in score, that earns another round
FIRST_FIT_GAIN = 30.0  # in score, that a first fit may still make if it has not converged
ROUGH_FIT_GAIN = 2.0  # and a rough one
THIN = 0.25  # radii: an array thicker than this has no mirror images that the closed form could miss

# Noise that the residuals imply, in radii, where the stated noise does not account for it. See `Noise.misfit`.
GROSS = 0.01  # several outliers may be hiding each other
LOST = 0.02  # the fit may lie in the wrong valley


class Restarts:
    """The candidates found so far for a batch of events, and the best of each."""

    def __init__(self, problem: Problem, noise: Noise, first: Candidates) -> None:
        self.problem, self.noise, self.first, self.pool, self.best = problem, noise, first, first, first

    def run(self, screening: outliers.Screening, other_root: Tensor, hope: Tensor, start: Tensor | None) -> Minima:
        problem, first = self.problem, self.first
        if problem.precision is not None:  # the closed form assumes one clock
            self._scatter(problem.has_several_clocks())
        # Outliers come first: once they are gone, most other starts are seen to be hopeless.
        self._reject(first.event, screening if problem.precision is None else None)

        before = self.best.score
        self._restart(~first.converged & (first.score < before + FIRST_FIT_GAIN), first.position, first.rejected)
        self._restart(hope < self.best.score + DECISIVE, other_root, first.rejected)
        if start is not None:
            self._restart(first.spare >= 0, start, self.best.rejected)
            self._restart(first.spare >= 2, start, outliers.consensus(problem, start)[0])
        self._reject(self._improved(before))

        before = self.best.score
        self._scatter(self._misfit(LOST))
        self._sample()
        self._reject(self._improved(before))

        curvature = conclude(problem, self.noise, self.pool, self.best).curvature
        edge = at_an_edge(problem, self.best, curvature)
        self._scatter(edge)
        self._mirror(curvature.nonlinear | edge)
        # A sensor may have been blamed for what was only the wrong valley.
        self._restart((curvature.nonlinear | edge) & self.best.rejected.any(0), self.best.position, first.rejected)
        return self._finish()

    def _add(self, more: Candidates | None) -> None:
        if more is not None:
            self.pool = join([self.pool, more])
            self.best = winners(self.problem, join([self.best, more]))

    def _improved(self, before: Tensor) -> Tensor:
        return where_true(self.best.score < before - IMPROVEMENT)

    def _misfit(self, largest: float) -> Tensor:
        return self.noise.misfit(self.best.cost, self.best.spare, self.problem.variance(), largest)

    def _restart(self, chosen: Tensor, starts: Tensor, rejected: Tensor) -> None:
        """Fit the chosen events from ``(dims, events)`` or ``(starts, dims, events)``."""
        event = where_true(chosen)
        if event.shape[0]:
            starts = pick(starts, event).view(-1, self.problem.dims, event.shape[0])
            self._add(fit_from(self.problem, self.noise, event, pick(rejected, event), starts))

    def _scatter(self, chosen: Tensor) -> None:
        self._restart(chosen, scattered(self.problem), self.best.rejected)

    def _mirror(self, chosen: Tensor) -> None:
        if chosen.any():
            centre, normal, thickness = plane(self.problem.without(self.best.rejected))
            image = self.best.position - 2 * dot(self.best.position - centre, normal) * normal
            self._restart(chosen & (thickness < THIN**2), image, self.best.rejected)

    def _sample(self) -> None:
        """Two outliers can pull a fit until others look guilty, so start from small subsets of the sensors."""
        several = (self.best.rejected.sum(0) > 1) & (self.best.spare < outliers.CROWD)
        # With less to spare only one sensor can be rejected, and each has been tried.
        event = where_true((self._misfit(GROSS) | several) & (self.problem.spare >= 4))
        if event.shape[0]:
            self._add(fit_without(self.problem, self.noise, *outliers.sampled(self.problem, event), self.best))

    def _reject(self, event: Tensor, screening: outliers.Screening | None = None) -> None:
        """Try other sets of inliers, for as long as the events' scores improve."""
        for _ in range(ROUNDS):
            if event.shape[0] == 0:
                return
            whole, best, before = take(self.problem, event), take(self.best, event), self.best.score
            if screening is None:
                kept = whole.without(best.rejected)
                local = kept.linearise(best.position)
                screening = outliers.screen(kept, self.noise, best, local, inverse(local.gram[:-1, :-1]))
            gross = self._misfit(GROSS)[event]
            proposals = outliers.removals(whole, best, screening, gross), outliers.reconsidered(whole, best)
            index, rejected = (torch.cat(parts, -1) for parts in zip(*proposals, strict=True))
            if index.shape[0]:
                self._add(fit_without(self.problem, self.noise, event[index], rejected, self.best))
            event, screening = self._improved(before), None

    def _finish(self) -> Minima:
        """Drop the candidates that cannot matter, and take the rest all the way to their minima."""
        alive = self.pool.score <= self.best.score[self.pool.event] + DECISIVE + ROUGH_FIT_GAIN
        pool, rough = (
            take(self.pool, where_true(alive & mask)) for mask in (self.pool.converged, ~self.pool.converged)
        )
        if rough.event.shape[0]:
            starts = rough.position.unsqueeze(0)
            pool = join([pool, fit_from(self.problem, self.noise, rough.event, rough.rejected, starts, rough=False)])
        return conclude(self.problem, self.noise, pool, winners(self.problem, pool))
