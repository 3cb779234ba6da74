import struct

import numpy as np
import pytest
import soundfile

RATE = 8000


def _sound(time):
    """One signal, known at every instant, so that any recorder's samples can be planted."""
    return 0.2 * sum(np.sin(2 * np.pi * frequency * time) for frequency in (101.3, 977.7, 2503.1))


def _record(path, start=0.0, seconds=3.0, rate=RATE, gains=(1,), chunks=None, **tags):
    """Write the planted sound from ``start`` on, with metadata as tags or as a WAV file's extra chunks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    subtype = "PCM_24" if path.suffix == ".flac" else "FLOAT"
    with soundfile.SoundFile(path, "w", rate, len(gains), subtype) as file:
        for name, value in tags.items():
            setattr(file, name, value)
        file.write(np.outer(_sound(start + np.arange(round(seconds * rate)) / rate), gains))
    for name, body in (chunks or {}).items():
        content = path.read_bytes()[8:] + name.encode() + struct.pack("<I", len(body)) + body + bytes(len(body) % 2)
        path.write_bytes(b"RIFF" + struct.pack("<I", len(content)) + content)
    return path


def _assert_aligned(recordings, start=2.1, end=2.4, gains=1, atol=2e-4):
    expected = _sound(np.arange(round(start * RATE), round(end * RATE)) / RATE)
    signals = recordings.read(start, end)
    np.testing.assert_allclose(signals, np.broadcast_to(np.outer(gains, expected), signals.shape), atol=atol)


@pytest.fixture
def table(save):
    def write(*names, **columns):
        rows = zip(names, range(len(names)), *columns.values(), strict=True)
        lines = [",".join(["sensor,x", *columns, "y"]), *(",".join(map(str, [*row, 0])) for row in rows)]
        return save("\n".join(lines), "sensors.csv")

    return write


@pytest.fixture
def sound():
    return _sound


@pytest.fixture
def record():
    return _record


@pytest.fixture
def assert_aligned():
    return _assert_aligned


@pytest.fixture
def save(tmp_path):
    """Write text to a file, and return its path."""

    def write(text, name="table.csv", encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes(text.encode(encoding))
        return path

    return write
