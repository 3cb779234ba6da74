"""Synthetic sources at 16 kHz: voices, animal calls, birdsong, machines, clicks, noise, chirps and pings.

Most are an excitation (pulses, noise or both) through a filter that changes with time. The filter is of minimum
phase, as a throat or a struck object is, so that sounds start sharply and ring afterwards.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tdoanet.networks.base import RATE
from tdoanet.simulation.draws import Draws

CLIP = 32_768  # samples: the longest window, with the echoes that lead up to it
HOP = 64  # samples between updates of a filter
BINS = 257  # of a filter's response, from 0 Hz to RATE / 2
NEPERS = math.log(10) / 20  # in a decibel


def synthesize(draws: Draws, count: int, samples: int, outdoors: bool = False) -> Tensor:
    """``(count, samples)`` clips of all kinds at unit power. ``samples`` is a multiple of ``HOP``."""
    kinds = draws.pick(torch.tensor([shares[outdoors] for shares in KINDS.values()]), count)
    clips = torch.empty(count, samples, device=draws.device)
    for kind, make in enumerate(KINDS):
        for rows in (kinds == kind).nonzero()[:, 0].split(16):  # 16 clips' filters fit the cache
            if len(rows):
                clips[rows] = _as_recorded(draws, make(draws, len(rows), samples), 0.1 if outdoors else 0.3)
    return clips


def unit_power(signals: Tensor) -> Tensor:
    return signals * (signals.square().mean(-1, keepdim=True) + 1e-20).rsqrt()


def voice(draws: Draws, count: int, samples: int) -> Tensor:
    """Runs of vowels, nasals, fricatives, bursts and pauses, each with its own formants and level."""
    frames, phones = samples // HOP, samples // (8 * HOP) + 2
    # Rows: vowel, nasal, fricative, burst, pause. Columns: share, frames, voicing dB, noise dB, slope dB an octave.
    table = torch.tensor(
        [
            [0.42, 26, 0, -22, -9],
            [0.16, 16, -8, -38, -13],
            [0.14, 24, -45, -17, 3],
            [0.1, 5, -40, -12, -1],
            [0.18, 20, -70, -60, -6],
        ],
        device=draws.device,
    )
    kinds = draws.pick(table[:, 0].expand(count, -1), phones)
    _, length, voicing, hiss, slope = table[kinds].unbind(-1)
    ends = (length * draws.log_uniform(0.5, 1.9, count, phones)).cumsum(-1)
    phone = torch.searchsorted(ends, torch.arange(frames, device=draws.device).repeat(count, 1).float()).clamp(
        max=phones - 1
    )

    neutral = torch.tensor([500.0, 1500, 2550, 3550, 4600, 5700, 6800], device=draws.device)
    swing = torch.tensor([250.0, 650, 400, 300, 300, 400, 400], device=draws.device)
    formants = (neutral + swing * draws.uniform(-1, 1, count, phones, 7)) * draws.uniform(0.9, 1.2, count, 1, 1)
    formants = _glide(formants.gather(1, phone[..., None].expand(-1, -1, 7)).mT, 9).mT
    slope = slope + 2 * draws.normal(count, 1) + 1.5 * draws.normal(count, phones)
    shape = _resonances(draws, formants, 50 + formants * 0.04) + _tilt(_glide(slope.gather(1, phone), 5), 500)

    stress = 4 * draws.normal(count, phones)
    attack = 3 + 2 * int(draws.integers(4))
    gains = [
        _glide(((level + stress) * NEPERS).exp().gather(1, phone), size)
        for level, size in ((voicing, attack), (hiss, 3))
    ]
    gains = [
        _stretch(gain * (2.5 * NEPERS * draws.curve(frames // 10 + 2, frames, count)).exp(), samples) for gain in gains
    ]
    wander = 0.16 * draws.curve(samples // 2500 + 2, samples, count) + draws.uniform(
        0.003, 0.025, count, 1
    ) * draws.curve(frames // 2 + 2, samples, count)
    pulses = pulse_train(draws.log_uniform(80, 260, count, 1) * wander.exp())
    pulses = pulses * (1 + 0.1 * draws.curve(frames // 2 + 2, samples, count))
    # Breath takes over from the harmonics at high frequencies.
    breath = F.pad(draws.normal(count, samples - 1).diff(), (1, 1)) * draws.uniform(0.05, 0.5, count, 1)
    return _filter(gains[0] * (pulses + breath) + gains[1] * draws.normal(count, samples), shape)


def call(draws: Draws, count: int, samples: int) -> Tensor:
    """Barks, cries and songs: bouts of a high, wavering pitch, more or less rough."""
    speed = int(draws.log_uniform(200, 6000))
    wander = draws.log_uniform(0.01, 0.25, count, 1) * draws.curve(samples // speed + 2, samples, count)
    pulses = pulse_train((draws.log_uniform(200, 4000, count, 1) * wander.exp()).clamp(max=0.45 * RATE))
    excitation = pulses + draws.log_uniform(0.01, 1.5, count, 1) * draws.normal(count, samples)
    return _filter(excitation * _bouts(draws, count, samples), _body(draws, count, samples))


def song(draws: Draws, count: int, samples: int) -> Tensor:
    """Whistles, hoots and trills: notes of nearly pure tone that sweep, bend or quaver. Half repeat a few notes."""
    length = draws.log_uniform(0.025 * RATE, 0.7 * RATE, count, 1)
    notes = samples // int(0.0125 * RATE) + 2
    motif = torch.arange(notes, device=draws.device) % (1 + draws.integers(3, count, 1)).where(
        draws.chance(0.5, count, 1), notes
    )
    traits = draws.uniform(-1, 1, 6, count, notes).gather(2, motif.expand(6, -1, -1))
    lengths = length * 2 ** traits[0]
    periods = lengths + length * draws.log_uniform(0.1, 2, count, 1)
    time = torch.arange(samples, device=draws.device) + periods[:, :1] * draws.uniform(0, 1, count, 1)
    note = torch.searchsorted(periods.cumsum(-1), time).clamp(max=notes - 1)
    progress = ((time - (periods.cumsum(-1) - periods).gather(1, note)) / lengths.gather(1, note)).clamp(0, 1)
    _, height, sweep, bend, quaver, level = traits.gather(2, note.expand(6, -1, -1))

    contour = 0.7 * height + sweep * (progress - 0.5) + bend * (progress - 0.5).square()
    vibrato = draws.log_uniform(0.003, 0.1, count, 1) * draws.chance(0.4, count, 1) * (1 + quaver) / 2
    contour = draws.log_uniform(0.08, 0.9, count, 1) * contour + vibrato * torch.sin(
        2 * math.pi * draws.log_uniform(8, 150, count, 1) / RATE * time
    )
    contour = contour + draws.log_uniform(0.0005, 0.02, count, 1) * draws.curve(samples // 200 + 2, samples, count)
    centre = draws.uniform(1500, 6500, count, 1).where(
        draws.chance(0.75, count, 1), draws.log_uniform(300, 1500, count, 1)
    )
    pitch = centre * contour.exp()
    harmonics = torch.arange(1, 5, device=draws.device).view(-1, 1, 1)
    gains = draws.log_uniform(0.01, 0.8, count, 1) ** (harmonics - 1) * (harmonics * pitch < 0.49 * RATE)
    tone = (gains * torch.sin(2 * math.pi * harmonics * _cycles(pitch))).sum(0)
    envelope = (4 * progress * (1 - progress)) ** draws.log_uniform(0.2, 2, count, 1)
    return tone * envelope * (4 * NEPERS * level).exp()


def machine(draws: Draws, count: int, samples: int) -> Tensor:
    """Engines, rotors and hums: a steady pitch with noise that throbs in step."""
    pitch = (
        draws.log_uniform(12, 400, count, 1)
        * (draws.log_uniform(0.002, 0.1, count, 1) * draws.curve(8, samples, count)).exp()
    )
    throb = 1 + draws.uniform(0, 1, count, 1) * torch.cos(2 * math.pi * _cycles(pitch))
    noise = draws.log_uniform(0.1, 3, count, 1) * throb * draws.normal(count, samples)
    return _filter(pulse_train(pitch) + noise, _body(draws, count, samples))


def clicks(draws: Draws, count: int, samples: int) -> Tensor:
    """Ticks, shots, crackle and rain: impulses that ring, from a few a second to thousands."""
    struck = draws.uniform(0, 1, count, samples) < draws.log_uniform(3, 2000, count, 1) / RATE
    struck[:, samples // 2] = True
    impulses = struck * draws.normal(count, samples) * draws.normal(count, samples).exp()
    return _filter(_ring(draws, impulses, 4, 1200), _body(draws, count, samples))


def noise(draws: Draws, count: int, samples: int) -> Tensor:
    """Wind, waves and hiss, steady or in bursts; a third of it is white."""
    white = draws.normal(count, samples) * _bouts(draws, count, samples).where(draws.chance(0.5, count, 1), 1)
    return white.where(draws.chance(0.33, count, 1), _filter(white, _body(draws, count, samples)))


def chirps(draws: Draws, count: int, samples: int) -> Tensor:
    """Repeated linear sweeps, from clicks of 2 ms to pings of half a second."""
    length = draws.log_uniform(32, 8000, count, 1)
    period = length + draws.log_uniform(300, 8000, count, 1)
    progress = torch.arange(samples, device=draws.device) % period / length
    start, end = draws.log_uniform(100, 7800, 2, count, 1)
    envelope = torch.sin(math.pi * progress.clamp(max=1)).clamp(min=0) ** draws.log_uniform(0.05, 2, count, 1)
    return envelope * (progress < 1) * torch.sin(2 * math.pi * _cycles(start + (end - start) * progress.clamp(max=1)))


def pings(draws: Draws, count: int, samples: int) -> Tensor:
    """Lone bursts of a few cycles to a hundred, as echolocation makes them, with silence between."""
    period = draws.uniform(1500, 6000, count, 1)
    time = torch.arange(samples, device=draws.device) % period - period / 2
    envelope = (time / draws.log_uniform(1, 50, count, 1)).square().clamp(max=60).mul(-0.5).exp()
    return envelope * torch.cos(
        2 * math.pi * (draws.uniform(0.03, 0.45, count, 1) * time + draws.uniform(0, 1, count, 1))
    )


# Each kind's share of the sounds indoors, and outdoors.
KINDS: dict[Callable[[Draws, int, int], Tensor], tuple[float, float]] = {
    voice: (0.6, 0.1),
    call: (0.12, 0.25),
    song: (0.04, 0.53),
    machine: (0.06, 0.02),
    clicks: (0.07, 0.05),
    noise: (0.05, 0.02),
    chirps: (0.03, 0.02),
    pings: (0.03, 0.01),
}


def _as_recorded(draws: Draws, clips: Tensor, reverberant: float) -> Tensor:
    """Sounds played back from recordings bring their own room and noise floor, common to all sensors."""
    count, samples = clips.shape
    clips = _ring(draws, clips, 60, 1000).where(draws.chance(reverberant, count, 1), clips)
    floor = draws.log_uniform(1e-4, 3e-2, count, 1) * draws.normal(count, samples)
    return unit_power(unit_power(clips) + floor)


def _ring(draws: Draws, signals: Tensor, shortest: float, longest: float) -> Tensor:
    """Add a tail of noise whose time constant lies between two numbers of samples."""
    count, samples = signals.shape
    time = torch.arange(samples, device=draws.device)
    decay = (-time / draws.log_uniform(shortest, longest, count, 1)).clamp(min=-30).exp()
    tail = F.normalize(draws.normal(count, samples) * decay, dim=-1) * draws.log_uniform(0.15, 2, count, 1)
    return signals + torch.fft.irfft(torch.fft.rfft(signals) * torch.fft.rfft(tail), samples)


def _cycles(pitch: Tensor) -> Tensor:
    """The phase of an oscillator at ``pitch`` hertz, in cycles from -0.5 to 0.5."""
    cycles = (pitch.double() / RATE).cumsum(-1)
    return (cycles - cycles.round()).float()


def pulse_train(pitch: Tensor) -> Tensor:
    """A pulse train of unit power with every harmonic below Nyquist: the Dirichlet kernel without its mean."""
    harmonics = (0.49 * RATE / pitch).floor().clamp(min=1)
    angle = math.pi * _cycles(pitch).abs() + 1e-6
    return (torch.sin((2 * harmonics + 1) * angle) / torch.sin(angle) - 1) * (2 * harmonics).rsqrt()


def _bouts(draws: Draws, count: int, samples: int) -> Tensor:
    """An envelope that switches on and off, gently or at once."""
    curve = draws.curve(samples // int(draws.log_uniform(300, 5000)) + 2, samples, count)
    return torch.sigmoid(
        (draws.log_uniform(2, 60, count, 1) * (curve + draws.uniform(-0.3, 0.8, count, 1))).clamp(min=-12)
    )


def _body(draws: Draws, count: int, samples: int) -> Tensor:
    """The decibel response of a resonating body, drifting slowly: ``(count, frames, BINS)``."""
    frames = samples // HOP
    drift = (draws.uniform(0, 0.1, count, 1, 1) * draws.curve(12, frames, count, 5).mT).exp()
    centres = draws.log_uniform(150, 7500, count, 1, 5) * drift
    widths = centres * draws.log_uniform(0.03, 0.8, count, 1, 5)
    return _resonances(draws, centres, widths) + _tilt(draws.uniform(-10, 3, count, 1), 700)


def _resonances(draws: Draws, centres: Tensor, widths: Tensor) -> Tensor:
    """Peaks in decibels at ``(count, frames, peaks)`` frequencies, over ``BINS``."""
    frequencies = torch.linspace(0, RATE / 2, BINS, device=draws.device)
    heights = draws.uniform(8, 24, len(centres), 1, centres.shape[-1], 1)
    return (heights * (1 + ((frequencies - centres[..., None]) / widths[..., None]).square()).rsqrt()).sum(-2)


def _tilt(slope: Tensor, corner: float) -> Tensor:
    """``slope`` decibels an octave above ``corner`` hertz, over ``BINS``."""
    frequencies = torch.linspace(0, RATE / 2, BINS, device=slope.device)
    return slope[..., None] * 0.5 * torch.log2(1 + (frequencies / corner).square())


def _filter(excitation: Tensor, decibels: Tensor) -> Tensor:
    """Pass each hop through the minimum-phase filter of unit gain that has its frame's response, and overlap-add."""
    count, samples = excitation.shape
    size = 2 * (BINS - 1)
    # A minimum-phase filter's cepstrum is the causal half of its log magnitude's.
    cepstrum = torch.fft.irfft(decibels * NEPERS, size)[..., : size // 2]
    phase = torch.fft.rfft(2 * cepstrum, size).imag
    magnitude = F.normalize((decibels * NEPERS).exp(), dim=-1) * BINS**0.5
    response = torch.complex(magnitude * phase.cos(), magnitude * phase.sin())
    pieces = torch.fft.irfft(torch.fft.rfft(excitation.view(count, -1, HOP), size) * response, size)
    return F.fold(pieces.mT, (1, samples + size - HOP), (1, size), stride=(1, HOP))[:, 0, 0, :samples]


def _glide(values: Tensor, frames: int) -> Tensor:
    """Turn steps along the last axis into ramps of an odd number of ``frames``."""
    return F.avg_pool1d(values, frames, 1, frames // 2, count_include_pad=False)


def _stretch(values: Tensor, samples: int) -> Tensor:
    return F.interpolate(values[None], samples, mode="linear")[0]
