"""What a network must offer to be trained, monitored, saved and used, and what it gets for free."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tdoanet.dsp import real_inverse_fft

RATE = 16_000  # Hz, of the simulated sounds that networks learn from
LONGEST = 16_384  # samples: the longest window in training
TARGET_WIDTH = 0.6  # samples: the narrowest Gaussian whose samples still have its mean
NEAR = 0.1 / 343  # s: 10 cm of sound in air. A larger error is a miss
IMPOSSIBLE = -1e4  # the log odds of a lag past the limit; finite, so that its product with a target of 0 is 0
HALF_PRECISION = (torch.float16, torch.bfloat16)  # torch.fft takes neither on a CPU, and few lengths on a GPU
PRECISION_REMEDY = "Convert it with model.float(), and train it with trainer.precision 32 or bf16-mixed."

# For a delay network: signals (batch, 2, samples), true delays (batch,) in samples, then whatever else it and its data
# agree on. For a position network, see `PositionNetwork.loss_terms`.
Batch = Sequence[Tensor]
Band = tuple[float, float] | None  # cycles a sample


class Errors(Protocol):
    """What training needs of any network's answers to a labelled batch."""

    @property
    def errors(self) -> Tensor:
        """``(batch,)``, absolute."""

    @property
    def metrics(self) -> dict[str, Tensor]:
        """Further ``(batch,)`` values, whose means are logged."""


@dataclass(frozen=True)
class Assessment:
    """A network's answers to one labelled batch. Lags and errors are in samples."""

    lags: Tensor  # (lags,), ascending
    response: Tensor  # (batch, lags)
    target: Tensor  # (batch, lags)
    errors: Tensor  # (batch,), absolute
    limits: Tensor | None = None  # (batch,), the largest |lag| searched, if that is less than all of ``lags``
    activity: Tensor | None = None  # hidden units' outputs, of any shape
    metrics: dict[str, Tensor] = field(default_factory=dict)  # further (batch,) values, whose means are logged


class Network(nn.Module):
    """What ``train.py`` can train and ``tdoanet.load`` can rebuild: a `DelayNetwork` or a `PositionNetwork`.

    Its constructor's arguments are kept as ``settings``, so they must be plain values: numbers, strings, ``None``, and
    lists or tuples of those.
    """

    settings: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        network = super().__new__(cls)
        bound = inspect.signature(cls.__init__).bind_partial(network, *args, **kwargs)
        bound.apply_defaults()
        named = dict(zip(list(bound.signature.parameters)[1:], bound.args[1:], strict=False))
        network.__dict__["settings"] = named | bound.kwargs
        return network

    def __init__(self, **settings: Any) -> None:
        """``settings`` replace the recorded values of the same names, for arguments that are not plain."""
        super().__init__()
        self.settings |= {name: value for name, value in settings.items() if name in self.settings}

    def valid_input(self) -> dict[str, Any]:
        """The input that this network is valid for, in plain values. Its checkpoints state it."""
        raise NotImplementedError

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        """Named scalars, already weighted. Training minimises their sum and logs each."""
        raise NotImplementedError

    def assess(self, batch: Batch) -> Errors:
        """Answer a validation or test batch."""
        raise NotImplementedError

    def at_level(self, signals: Tensor) -> Tensor:
        """``signals`` as ``forward`` gets them, in training and in use."""
        if self.valid_input().get("level") == "recorded":
            return signals
        signals = signals - signals.mean(-1, keepdim=True)
        return signals * (signals.square().mean(-1, keepdim=True) + 1e-20).rsqrt()


class DelayNetwork(Network):
    """A delay estimator that ``estimate_delays`` can run.

    A subclass needs ``valid_input``, and a ``forward`` that maps ``(batch, 2, samples)`` to logits over the lags
    ``-max_lag`` to ``max_lag``.
    """

    def valid_input(self) -> dict[str, Any]:
        """``sample_rate`` in hertz and ``max_lag`` in samples are needed. ``samples`` fixes the window's length.

        Each channel comes with zero mean and unit power, unless ``level`` is ``"recorded"``.
        """
        raise ValueError(f"{type(self).__name__} needs a method valid_input() that gives sample_rate and max_lag.")

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        """By default, the cross-entropy against a narrow Gaussian at the true delay.

        Every second pair is swapped, so that data with delays of one sign teach both.
        """
        signals, delays = batch[:2]
        swapped = torch.arange(len(signals), device=signals.device) % 2 == 1
        signals = signals.flip(1).where(swapped[:, None, None], signals)
        _, logits, target = self._logits_and_targets(signals, (-delays).where(swapped, delays))
        return {"cross_entropy": F.cross_entropy(logits, target)}

    def assess(self, batch: Batch) -> Assessment:
        signals, delays = batch[:2]
        lags, logits, target = self._logits_and_targets(signals, delays)
        errors = (lags[logits.argmax(-1)] - delays).abs()
        metrics = {
            "miss": (errors > NEAR * self.valid_input()["sample_rate"]).float(),
            "cross_entropy": F.cross_entropy(logits, target, reduction="none"),
        }
        return Assessment(lags, logits.softmax(-1), target, errors, metrics=metrics)

    @cached_property
    def target_width(self) -> float:
        """The spread, in lags, that the loss asks of even a certain answer. ``std`` leaves it out."""
        return TARGET_WIDTH if type(self).loss_terms is DelayNetwork.loss_terms else 0.0

    def lag_step(self, sample_rate: float, samples: int, band: Band) -> float:
        """A recording's samples from one of this network's lags to the next, or a ``ValueError`` if it is refused."""
        return samples / max(2, round(samples * self.valid_input()["sample_rate"] / sample_rate))

    def lag_odds(self, signals: Tensor, pairs: Tensor, limits: Tensor, reach: int, step: float, band: Band) -> Tensor:
        """Each lag's log odds against unrelated channels: the one way in which ``estimate_delays`` runs a network.

        By default the signals are resampled and cut into windows for ``forward``. Most lags hold no source, so the
        median logit stands for unrelated channels.

        Args:
            signals: ``(batch, sensors, samples)``, at the recording's rate.
            pairs: ``(pairs, 2)``.
            limits: ``(batch, pairs)``: each pair's largest lag, in the network's lags.
            reach: A whole number that no limit exceeds.
            step: What ``lag_step`` gave.
            band: The frequencies to use, or ``None`` for all.

        Returns:
            ``(batch, pairs, 2 · reach + 3, polarities)``, with lag 0 in the middle.
        """
        facts = self.valid_input()
        if step != 1 or band is not None:
            signals = resample(signals, round(signals.shape[-1] / step), band)
        samples, max_lag = signals.shape[-1], facts["max_lag"]
        length = facts.get("samples") or min(max(samples, max_lag + 1), max(LONGEST, 4 * max_lag))
        # Windows overlap by the longest delay, so that a short sound is whole in one.
        windows = windows_of(signals, length, max_lag)
        # Over the root of their number, so that windows of noise add up to no more than one of them does.
        logits = sum(_logits(self, window[:, pairs].flatten(0, 1)) for window in windows) / len(windows) ** 0.5
        ratios = logits - logits.topk(max_lag + 1).values[:, -1:]
        return within_limits(ratios.to(signals.dtype).view(*limits.shape, -1, 1), limits, reach)

    def checked(self, logits: Any, batch: int) -> Tensor:
        """What ``forward`` gave, if it has the promised shape. Minus infinity becomes ``IMPOSSIBLE``."""
        shape = (batch, 2 * self.valid_input()["max_lag"] + 1)
        return checked_logits(
            self, logits, shape, "over the lags -max_lag to max_lag, of shape (batch, 2 * max_lag + 1)"
        )

    def _logits_and_targets(self, signals: Tensor, delays: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Lags, logits and targets. A delay that is NaN or past ``max_lag`` has a target of zeros, and so no loss."""
        if signals.ndim != 3 or signals.shape[1] != 2 or delays.shape != signals.shape[:1]:
            raise ValueError(
                "A batch must start with signals (batch, 2, samples) and delays (batch,), "
                f"got {tuple(signals.shape)} and {tuple(delays.shape)}. Change the data module."
            )
        max_lag = self.valid_input()["max_lag"]
        lags = torch.arange(-max_lag, max_lag + 1, dtype=signals.dtype, device=signals.device)
        target = (-((lags - delays[:, None]) / TARGET_WIDTH).square() / 2).softmax(-1)
        return lags, _logits(self, signals), target.where(delays[:, None].abs() <= max_lag, 0)


def _logits(network: DelayNetwork, signals: Tensor) -> Tensor:
    """``forward``'s answer, checked. It is no method, since a compiled wrapper's methods skip the compiled code."""
    with full_precision_advised(signals):
        return network.checked(network(network.at_level(signals)), signals.shape[0])


@contextmanager
def full_precision_advised(signals: Tensor) -> Iterator[None]:
    """Say what to do if a network fails on these signals, and they are of half precision."""
    try:
        yield
    except RuntimeError as error:
        if signals.dtype in HALF_PRECISION:
            raise ValueError(f"The network failed in {signals.dtype}: {error}. {PRECISION_REMEDY}") from error
        raise


def checked_logits(network: Network, logits: Any, shape: tuple[int, ...], meaning: str) -> Tensor:
    if not (isinstance(logits, Tensor) and logits.is_floating_point() and logits.shape == shape):
        got = f"{logits.dtype} of shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits)
        raise ValueError(f"{type(network).__name__}.forward must give real logits {meaning} = {shape}, got {got}.")
    return logits.where(~logits.isneginf(), IMPOSSIBLE)


def windows_of(signals: Tensor, length: int, overlap: int) -> list[Tensor]:
    """Stretches of exactly ``length`` samples that cover the signals, which are padded with zeros if shorter."""
    signals = F.pad(signals, (0, max(0, length - signals.shape[-1])))
    spare = signals.shape[-1] - length
    count = math.ceil(spare / max(length / 2, length - overlap)) + 1
    return [signals.narrow(-1, round(spare * index / max(1, count - 1)), length) for index in range(count)]


def within_limits(ratios: Tensor, limits: Tensor, reach: int, beyond: float = 0.0) -> Tensor:
    """Log odds from log-likelihood ratios ``(..., lags, polarities)``, with equal priors within ``limits``, ``(...)``.

    The result runs from ``-reach - 1`` to ``reach + 1``. Lags that the ratios lack get ``beyond``.
    """
    more = reach + 1 - ratios.shape[-2] // 2
    outside = torch.arange(-reach - 1, reach + 2, device=limits.device).abs() > limits[..., None] + 1
    odds = F.pad(ratios, (0, 0, more, more), value=beyond) - (2 * limits + 3).log()[..., None, None]
    return odds.masked_fill(outside[..., None], IMPOSSIBLE)


def resample(signals: Tensor, samples: int, band: Band = None) -> Tensor:
    """The same stretch of time in another number of ``samples``, by the FFT, with only ``band`` left in it."""
    spectra = torch.fft.rfft(signals.float() if signals.dtype in HALF_PRECISION else signals, norm="forward")
    if band is not None:
        frequencies = torch.fft.rfftfreq(signals.shape[-1], device=signals.device)
        spectra = spectra * ((frequencies >= band[0]) & (frequencies <= band[1]))
    return real_inverse_fft(spectra, samples, "forward").to(signals.dtype)


def like_weights(network: nn.Module) -> Tensor:
    """A tensor on the network's device and of its dtype, even if it has no weights."""
    floats = (each for each in chain(network.parameters(), network.buffers()) if each.is_floating_point())
    return next(floats, torch.empty(0))
