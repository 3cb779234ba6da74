"""Small jobs with known answers, one for each of the manual's guides. Each gives its files by name."""

import math
from collections.abc import Callable
from datetime import UTC, datetime

import numpy as np
import polars as pl
import torch
from scipy.signal import fftconvolve
from torch import Tensor

from tdoanet.geometry import SPEED_OF_LIGHT, speed_of_sound
from tdoanet.simulation.draws import Draws
from tdoanet.simulation.moving import heard_along, voice
from tdoanet.simulation.scene import TEMPERATURE

# A table, raw bytes, or a recording's ``(channels, samples)`` with their rate.
Files = dict[str, pl.DataFrame | bytes | tuple[np.ndarray, int]]
AIR, WATER = speed_of_sound(TEMPERATURE), 1480.0  # m/s


def howls(draws: Draws) -> Files:
    """Seven recorders across a kilometre hear four long howls, in a wind that a weather station logs."""
    rate, wind, turns = 4000, torch.tensor([4.0, -2]), torch.arange(6) * math.pi / 3
    sensors = torch.cat([500 * torch.column_stack([turns.cos(), turns.sin()]), torch.zeros(1, 2)])
    sensors, places = (sensors + draws.uniform(-60, 60, 7, 2)).round(), draws.uniform(-380, 380, 4, 2).round()
    time, starts, signals = _time(52, rate), 3.0 + 12 * torch.arange(4), torch.zeros(7, 52 * rate)
    for start, place in zip(starts, places, strict=True):
        part = ((time - start) / 4).clamp(0, 1)
        pitch = float(draws.uniform(330, 450, 1)) * (1 + 0.4 * (math.pi * part**0.6).sin()) + 6 * (20 * time).sin()
        phase = 2 * math.pi * pitch.cumsum(0) / rate
        sound = (phase.sin() + (2 * phase).sin() / 2) * (8 * (math.pi * part).sin()).clamp(max=1)
        late = -(sensors - place) @ wind / AIR**2 * rate
        heard = heard_along(sound.float(), place.double().expand(len(time), -1), time, sensors.double(), AIR)
        signals += torch.stack([one.roll(round(float(lag))) for one, lag in zip(heard, late, strict=True)])
    recorded, table = with_echoes(signals, rate, 1.5, 0.6, 0.3, draws), _table(sensors, sensor=_names("R", 7))
    weather = {"time": [0, 60], "temperature": TEMPERATURE, "wind_east": float(wind[0]), "wind_north": float(wind[1])}
    return {
        **{f"{name}.wav": (one[None], rate) for name, one in zip(table["sensor"], recorded, strict=True)},
        "sensors.csv": table,
        "weather.csv": pl.DataFrame(weather),
        "truth.csv": _table(places, time=starts),
    }


def bats(draws: Draws) -> Files:
    """A bat sweeps past six microphones on two poles, and calls ten times a second."""
    rate, time = 192_000, _time(2, 192_000)
    sensors = torch.tensor([[0, 0, 0.5], [0, 0, 3], [3, 0, 0.5], [3, 0, 3], [1.5, 1.5, 0.4], [1.5, -1, 1.8]]).double()
    turn = time + float(draws.uniform(-0.2, 0.2, 1))
    path = torch.column_stack(
        [1.5 - 4 * (turn + 0.6).cos(), 1.5 + 3 * (turn + 0.6).sin(), 2.5 + 0.6 * (2 * turn).sin()]
    )
    part = ((time - 0.05) % 0.1 / 0.003).clamp(max=1)
    sound = (2 * math.pi * 0.003 * (75e3 * part - 20e3 * part**2)).sin() * (math.pi * part).sin()
    recorded = with_echoes(heard_along(sound.float(), path, time, sensors, AIR), rate, 0.02, 0.3, 0.05, draws)
    calls = ((time >= 0).nonzero()[:, 0])[rate // 20 :: rate // 10]
    return {
        "array.wav": (recorded, rate),
        "sensors.csv": _table(sensors, sensor=_names("M", 6), temperature=TEMPERATURE),
        "truth.csv": _table(path[calls], time=time[calls]),
    }


def room(draws: Draws) -> Files:
    """Three talkers take turns in a room of 6 × 5 × 2.8 m, with six microphones near its walls."""
    rate, time, box = 16_000, _time(12, 16_000), torch.tensor([6, 5, 2.8]).double()
    sensors = torch.tensor([[1, 1, 8], [9, 1, 3], [9, 9, 8], [1, 9, 3], [5, 1, 6], [4, 6, 9]]) * box / 10
    seats = (torch.tensor([[2, 2, 1.2], [4.2, 2.3, 1.2], [3, 3.7, 1.3]]) + draws.uniform(-0.1, 0.1, 3, 3)).double()
    signals = torch.zeros(6, 12 * rate)
    for talker, seat in enumerate(seats):
        is_talking = (time - 0.3 - 2 * talker) % 6 < 1.6
        sound = voice(time, 110 + 50 * talker, draws) * is_talking * (12 * time + talker).sin().abs().float()
        images = [
            seat.index_put((torch.tensor(axis),), 2 * side * box[axis] - seat[axis])
            for axis in range(3)
            for side in (0, 1)
        ]
        for gain, place in zip([1.0] + [0.6] * 6, [seat, *images], strict=True):
            signals += gain * heard_along(sound, place.expand(len(time), -1), time, sensors, AIR)
    return {
        "room.wav": (with_echoes(signals, rate, 0.4, 0.5, 0.05, draws), rate),
        "sensors.csv": _table(sensors, sensor=_names("M", 6), temperature=TEMPERATURE),
        "truth.csv": _table(seats, talker=[1, 2, 3]),
    }


def tags(draws: Draws) -> Files:
    """For two hours, eight receivers on free clocks log a fish's tag, and the sync tags that hang on three of them."""
    corners = torch.cartesian_prod(torch.arange(4.0), torch.arange(2.0)) * torch.tensor([70, 130])
    sensors, names = (corners + draws.uniform(-15, 15, 8, 2)).double().round(decimals=1), _names("H", 8)
    offsets, drifts, parts = draws.uniform(-60, 60, 8).double(), draws.uniform(-2e-5, 2e-5, 8).double(), []
    origin = datetime(2024, 5, 1, 5, 30, tzinfo=UTC)
    for tag, home in {"sync1": 0, "sync2": 3, "sync3": 6, "pike": None}.items():
        sent = draws.uniform(*((15, 25) if home is None else (40, 80)), 360 if home is None else 120).double().cumsum(0)
        path = torch.column_stack([105 + 80 * (sent / 1100).sin(), 65 + 45 * (sent / 700).cos()])
        ranges = torch.cdist(path if home is None else sensors[home].expand_as(path), sensors)
        is_echo = draws.chance(0.03, *ranges.shape)
        times = sent[:, None] + ranges / WATER + 3e-4 * draws.normal(*ranges.shape) + 0.02 * is_echo
        ping, receiver = (draws.uniform(100, 400, *ranges.shape) > ranges).nonzero().T
        shown = (times * (1 + drifts) + offsets)[ping, receiver]
        parts.append(pl.DataFrame({"time": shown.numpy(), "receiver": np.array(names)[receiver], "tag": tag}))
    dated = pl.lit(origin) + pl.duration(microseconds=1e6 * pl.col("time"))
    return {
        "detections.csv": pl.concat(parts).sort("time").with_columns(time=dated),
        "sensors.csv": _table(sensors, receiver=names),
        "sync_tags.csv": pl.DataFrame({"tag": ["sync1", "sync2", "sync3"], "receiver": [names[0], names[3], names[6]]}),
        "truth.csv": _table(path, time=sent).with_columns(time=dated),
    }


def towed(draws: Draws) -> Files:
    """A ship tows two hydrophones, 30 m apart, past two whales. It turns while it hears the second."""
    time = torch.arange(0.0, 2401, 10).double()
    course = (torch.atleast_1d(time - 1600) / 500).clamp(0, 1) * 0.7
    heading = torch.column_stack([course.cos(), course.sin()])
    front, whales = 30 * heading.cumsum(0), (torch.tensor([[1500, 700], [5500, -600]]) + draws.uniform(-99, 99, 2, 2))
    pair, parts = torch.stack([front, front - 30 * heading]), []
    for number, rows in enumerate((slice(10, 100), slice(140, 230))):
        delay = -(pair[:, rows] - whales[number]).norm(dim=2).diff(dim=0)[0] / WATER
        columns = {"time": time[rows].numpy(), "first": "front", "second": "rear"}
        delay = delay + 1e-4 * draws.normal(len(delay))
        parts.append(pl.DataFrame({"event": f"whale{number + 1}", **columns, "delay": delay.round(decimals=6).numpy()}))
    paths = [_table(path, sensor=name, time=time) for name, path in zip(("front", "rear"), pair, strict=True)]
    return {
        "delays.csv": pl.concat(parts),
        "sensors.csv": pl.concat(paths),
        "truth.csv": _table(whales, event=["whale1", "whale2"]),
    }


def radio(draws: Draws) -> Files:
    """Four receivers hear a wide FM station. Each is off tune, has a spike at 0 Hz, and saves 8-bit samples."""
    rate, samples, names = 250_000, 100_000, ["north", "east", "south", "west"]
    sensors = torch.tensor([[500, 8000], [8500, 7500], [9000, 0], [0, 0]]).double()
    station, time = draws.uniform(2500, 6000, 1, 2).double().round(), torch.arange(samples).double() / rate
    audio = torch.from_numpy(np.convolve(draws.normal(samples), np.hanning(16), "same"))
    spectrum, hertz = (
        torch.fft.fft((0.6j * (audio / audio.std()).cumsum(0)).exp()),
        torch.fft.fftfreq(samples, 1 / rate),
    )
    heard = torch.fft.ifft(spectrum * (-2j * math.pi * hertz * torch.cdist(sensors, station) / SPEED_OF_LIGHT).exp())
    heard = heard * (2j * math.pi * draws.uniform(-5000, 5000, 4, 1) * time).exp() + 0.4
    stored = (128 + 50 * (torch.view_as_real(heard) + 0.12 * draws.normal(4, samples, 2))).byte().numpy()
    return {
        **{f"{name}_98.5M_250k.cu8": one.tobytes() for name, one in zip(names, stored, strict=True)},
        "sensors.csv": _table(sensors, receiver=names),
        "truth.csv": _table(station),
    }


EXAMPLES: dict[str, Callable[[Draws], Files]] = {one.__name__: one for one in (howls, bats, room, tags, towed, radio)}


def _time(seconds: int, rate: int) -> Tensor:
    """From a little before the recording starts."""
    return torch.arange(-rate // 10, seconds * rate, dtype=torch.float64) / rate


def with_echoes(signals: Tensor, rate: int, decay: float, tail: float, noise: float, draws: Draws) -> np.ndarray:
    """With a ``tail`` of echoes that falls by 60 dB in ``decay`` seconds, and ``noise``. Both are relative levels."""
    seconds = torch.arange(round(decay * rate)) / rate
    echoes = draws.normal(len(signals), len(seconds)) * 1e-3 ** (seconds / decay) * (seconds > decay / 50)
    response = tail * torch.nn.functional.normalize(echoes, dim=1) + (seconds == 0)
    heard = fftconvolve(signals, response, axes=1)[:, : signals.shape[1]]
    heard = heard + noise * np.median(heard.std(1)) * draws.normal(*heard.shape).numpy()
    return 0.9 * heard / abs(heard).max()


def _names(letter: str, count: int) -> list[str]:
    return [f"{letter}{number}" for number in range(1, count + 1)]


def _table(places: Tensor, **columns: object) -> pl.DataFrame:
    given = {
        name: one.double().round(decimals=4).numpy() if isinstance(one, Tensor) else one
        for name, one in columns.items()
    }
    return pl.DataFrame(given | dict(zip("xyz", places.double().round(decimals=3).numpy().T, strict=False)))
