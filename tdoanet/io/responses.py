"""Measured room responses, each from a known place: SOFA files, or audio files with a table."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tdoanet.atomic import reading
from tdoanet.io.truth import unit_vectors


class Response(NamedTuple):
    """Lengths are in metres."""

    filters: np.ndarray  # (sensors, taps)
    sample_rate: float
    sensors: np.ndarray  # (sensors, 3)
    source: np.ndarray  # (3,)


def read_sofa(path: Path) -> list[Response]:
    """A response for each measurement and emitter of an AES69 file of FIR data, in the file's global frame."""
    if not find_spec("h5py"):
        raise ValueError('SOFA files need the sofa extra. Run: pip install "tdoanet[sofa]"')
    import h5py

    try:
        with h5py.File(reading(path)) as file:
            return _responses(file)
    except (OSError, KeyError, ValueError, IndexError) as error:
        raise ValueError(
            f"{path} is not a SOFA file of impulse responses with their positions ({error}). "
            "Save it with a convention of FIR data, such as SingleRoomSRIR."
        ) from error


def _responses(file: Any) -> list[Response]:
    filters = np.asarray(file["Data.IR"], np.float32)
    # The standard's two orders of measurements, receivers, emitters and taps.
    is_taps_last = _text(file.attrs.get("DataType", "")) == "FIRE"
    filters = filters[:, :, None] if filters.ndim == 3 else filters if is_taps_last else filters.swapaxes(2, 3)
    count, receivers, emitters, _ = filters.shape
    rates = np.broadcast_to(np.ravel(file["Data.SamplingRate"]), count)
    delays = np.asarray(file["Data.Delay"])
    delays = np.broadcast_to(delays.reshape(len(delays), receivers, -1), filters.shape[:3])
    sensors = np.broadcast_to(_placed(file, "Listener", "Receiver"), (count, receivers, 3))
    sources = _placed(file, "Source", "Emitter")
    sources = np.broadcast_to(sources if sources.shape[1] == emitters else sources[:, :1], (count, emitters, 3))
    return [
        Response(_delayed(filters[take, :, one], delays[take, :, one]), rates[take], sensors[take], sources[take, one])
        for take, one in np.ndindex(count, emitters)
    ]


def _placed(file: Any, body: str, part: str) -> np.ndarray:
    """The global ``(measurements or 1, parts, 3)`` of parts that are given in their body's own frame."""
    parts = np.atleast_3d(file[f"{part}Position"]).transpose(2, 0, 1)
    forward, up = (
        _cartesian(file, f"{body}View", np.asarray(file.get(f"{body}{name}", default)))
        if f"{body}{name}" in file
        else np.array([default], float)
        for name, default in (("View", [1, 0, 0]), ("Up", [0, 0, 1]))
    )
    forward, left = np.broadcast_arrays(forward, np.cross(up, forward))
    axes = np.stack([forward, left, np.cross(forward, left)], 1)
    offsets = _cartesian(file, f"{part}Position", parts) @ (axes / np.linalg.norm(axes, axis=-1, keepdims=True))
    return _cartesian(file, f"{body}Position", np.asarray(file[f"{body}Position"]))[:, None] + offsets


def _cartesian(file: Any, name: str, values: np.ndarray) -> np.ndarray:
    """``(..., 3)`` values of the type that the variable ``name`` states."""
    is_spherical = name in file and _text(file[name].attrs.get("Type", "")).lower() == "spherical"
    return unit_vectors(values[..., :2]) * values[..., 2:] if is_spherical else values


def _text(attribute: Any) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute)


def _delayed(filters: np.ndarray, samples: np.ndarray) -> np.ndarray:
    if not (samples := samples - samples.min()).any():
        return filters
    size = filters.shape[1] + int(samples.max()) + 1
    turn = np.exp(-2j * np.pi * np.fft.rfftfreq(size) * samples[:, None])
    return np.fft.irfft(np.fft.rfft(filters, size) * turn, size).astype(np.float32)
