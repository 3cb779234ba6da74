"""Receivers' own files: raw IQ, SigMF, KiwiSDR WAV, and what SDR programs put in a WAV file of I and Q."""

import logging
import math
import re
import struct
from fractions import Fraction
from itertools import islice
from pathlib import Path

import numpy as np

from tdoanet.inputs import choose
from tdoanet.io.audio import AudioFile, wav_chunks
from tdoanet.io.series import RawFile
from tdoanet.io.stamps import find_stamp

log = logging.getLogger(__name__)

# The numbers of raw IQ, by the words that programs have for them. Gqrx's is fc.
RAW_NUMBERS = {"cu8": "u1", "cs8": "i1", "cs16": "<i2", "sc16": "<i2"}
RAW_NUMBERS |= dict.fromkeys(("cf32", "fc32", "cfile", "fc"), "<f4")
SIGMF_META, SIGMF_DATA, SIGMF_ARCHIVE = ".sigmf-meta", ".sigmf-data", ".sigmf"
RADIO_SUFFIXES = {*(f".{word}" for word in RAW_NUMBERS), ".raw", ".iq", SIGMF_META, SIGMF_DATA, SIGMF_ARCHIVE}
BINARY_SUFFIXES = {".bin", ".dat"}  # raw IQ only where its format is given
# The times of SigMF captures are often a computer's. Within this many seconds, one follows the last with no gap.
CAPTURE_JITTER = 0.01
EXACT_STEP = Fraction(1, 10**6)  # seconds; a time with fewer digits is not the sample clock's

WEEK = 604_800  # seconds
GPS_EPOCH = 315_964_800 - 18  # Unix time at which GPS weeks start: 6 January 1980, less the leap seconds up to 2017
KIWI_STALE_STAMPS = 2  # the first stamps are empty, or left from an earlier connection
KIWI_OLDEST_FIX = 252  # seconds; the age stops counting here, and is 255 where there has never been a fix
KIWI_FIT_SECONDS = 30  # of stamps in one straight line: long against their 0.1 µs of noise, short for a crystal
# Hertz in a name: with their unit, then as rtl_433, kiwirecorder and Gqrx write them.
_NUMBER = r"(?i)(?<![\d.])(\d+(?:\.\d+)?)"
_FREQUENCY = re.compile(rf"{_NUMBER}(?:([kMG]?)Hz|(M)(?![a-z]))|\d{{8}}T\d{{6}}Z_(\d+)_|(\d+)_\d+_fc")
_RATE = re.compile(rf"{_NUMBER}(?:([kMG]?)sps|(k)(?![a-z])|_fc(?![^\W_]))")


def is_kiwi(path: Path) -> bool:
    return path.suffix.lower() == ".wav" and any(chunk.name == "kiwi" for chunk in islice(wav_chunks(path), 3))


def raw_format(path: Path, given: str | None) -> str | None:
    """Which of `RAW_NUMBERS` a file with no header holds, by its name or else as ``given``."""
    words = re.split(r"[\W_]+", path.name.lower())
    is_raw = path.suffix.lower() in RADIO_SUFFIXES | BINARY_SUFFIXES and not path.suffix.startswith(SIGMF_ARCHIVE)
    return next((word for word in reversed(words) if word in RAW_NUMBERS), given) if is_raw else None


def open_radio(path: Path, rate: float | None, format: str | None) -> RawFile | None:
    """None if the file is not raw IQ, SigMF or a KiwiSDR's."""
    if word := raw_format(path, format):
        return _raw(path, rate, word)
    return (
        _sigmf(path, rate) if path.suffix.lower().startswith(SIGMF_ARCHIVE) else _kiwi(path) if is_kiwi(path) else None
    )


def says_iq(file: AudioFile) -> bool:
    """Whether an SDR program marked a WAV file as I and Q, by its header or its name."""
    return bool(file.chunk("auxi") or re.search(r"(?i)(?<![a-z])iq(?![a-z])|baseband", file.path.stem))


def take_as_iq(file: AudioFile) -> None:
    file.pair_channels()
    # SpectraVue's chunk, which HDSDR and SDRuno write too: two times of 16 bytes, then the centre frequency.
    auxi = file.chunk("auxi")
    stated = int.from_bytes(auxi[32:36], "little") if b"<" not in auxi[:3] else 0  # SDR Console's is XML
    file.centre_frequency = stated or _named_frequency(file.path, file.sample_rate)


def _named_hertz(pattern: re.Pattern[str], path: Path) -> list[float]:
    texts = ("".join(groups).lower() for groups in pattern.findall(path.stem))
    return [float(text.replace("k", "e3").replace("m", "e6").replace("g", "e9")) for text in texts]


def _named_frequency(path: Path, rate: float) -> float | None:
    return next((hertz for hertz in _named_hertz(_FREQUENCY, path) if not math.isclose(hertz, rate)), None)


def _with_rate(path: Path, rate: float | None, channels: int, frames: int, **fields: object) -> RawFile:
    if rate is None:
        raise ValueError(f"{path} does not state its sample rate. Give it with --rate HZ.")
    if not 1 <= rate < math.inf:
        raise ValueError(f"{path} cannot have a sample rate of {rate:g} Hz. Give --rate in hertz, as in 2.4e6.")
    if frames <= 0:
        raise ValueError(f"Cannot read the recording {path}: it holds no samples. Leave it out.")
    if rate != round(rate) and not fields.get("timing"):
        fields["timing"] = np.array([0, frames]), np.array([0, frames / rate])
    return RawFile(path, round(rate), channels, frames, **fields)  # type: ignore[arg-type]


def _raw(path: Path, rate: float | None, word: str) -> RawFile:
    number, rate = np.dtype(choose(RAW_NUMBERS, word, "--format")), rate or next(iter(_named_hertz(_RATE, path)), None)
    file = _with_rate(path, rate, 1, path.stat().st_size // (2 * number.itemsize), is_iq=True, number=number)
    file.centre_frequency = _named_frequency(path, file.sample_rate)
    return file


def _sigmf(path: Path, rate: float | None) -> RawFile:
    from sigmf import sigmffile

    halves = "A SigMF recording is two files of one name. Put the missing one beside it."
    if not path.is_file():
        raise ValueError(f"{path.with_suffix(SIGMF_DATA)} has no {path.name}. {halves}")
    try:
        recording = sigmffile.fromfile(str(path), skip_checksum=True)
        about, captures = recording.get_global_info(), recording.get_captures() or [{}]
        kind = sigmffile.dtype_info(about.get("core:datatype"))
    except Exception as error:  # sigmf passes on whatever JSON, NumPy and tarfile raise
        raise ValueError(f"Cannot read {path} as SigMF: {str(error).rstrip('.')}. Mend it, or leave it out.") from error
    if recording.data_file is None:
        raise ValueError(f"{path} has no {path.with_suffix(SIGMF_DATA).name}. {halves}")
    rate, channels = about.get("core:sample_rate", rate), about.get("core:num_channels", 1)

    # Each capture is a segment.
    firsts = np.array([max(one.get("core:sample_start", 0) - about.get("core:offset", 0), 0) for one in captures])
    counts = np.diff(np.append(firsts, recording.sample_count).clip(max=recording.sample_count))
    headers = np.cumsum([0, *(capture.get("core:header_bytes", 0) for capture in captures[1:])])
    start, delays = _capture_delays(captures, firsts.tolist(), rate)
    places = recording.data_offset + headers + firsts * channels * kind["sample_size"]
    segments = np.stack([firsts + np.rint(delays).astype(int), places, counts], -1)
    knots, timing = np.stack([segments[:, 0], segments[:, 0] + counts], -1).ravel(), None
    if (delays % 1).any():
        timing = knots, (knots + np.repeat(delays - np.rint(delays), 2)) / rate

    frequencies = {capture["core:frequency"] for capture in captures if "core:frequency" in capture}
    if len(frequencies) > 1:
        log.info(f"{path} is retuned midway. The other receivers are taken to be retuned with it.")
    place = captures[0].get("core:geolocation") or about.get("core:geolocation")
    return _with_rate(
        path,
        rate,
        channels,
        int(knots[-1]),
        is_iq=kind["is_complex"],
        start=start,
        centre_frequency=float(frequencies.pop()) if len(frequencies) == 1 else None,
        location=tuple(place["coordinates"]) if place and "coordinates" in place else None,
        number=kind["component_dtype"],
        segments=segments,
        timing=timing,
        data_path=Path(recording.data_file),
    )


def _capture_delays(captures: list[dict], firsts: list[int], rate: float | None) -> tuple[Fraction | None, np.ndarray]:
    """The time of the first sample, and the samples lost before each capture, by the receiver's count or the times."""
    stamps = [find_stamp(capture.get("core:datetime", "")) if rate else None for capture in captures]
    starts = [one and one.utc - first / Fraction(rate or 1) for one, first in zip(stamps, firsts, strict=True)]
    known, delays = [start for start in starts if start is not None], np.zeros(len(captures))
    late = [None if start is None else float((start - known[0]) * Fraction(rate or 1)) for start in starts]
    step = min((stamp.step for stamp in stamps if stamp), default=1)
    slack = float(step) * (rate or 0) if step <= EXACT_STEP else 0
    # The sample clock's times are whole numbers of samples late, and never early.
    is_exact = slack and all(one is None or abs(one - max(round(one), 0)) <= slack for one in late)
    counted = [one.get("core:global_index", np.nan) - first for one, first in zip(captures, firsts, strict=True)]
    for index, samples in list(enumerate(late))[1:]:
        delays[index] = np.nan_to_num(counted[index] - np.nan_to_num(counted[0]), nan=delays[index - 1])
        least = slack if is_exact else CAPTURE_JITTER * (rate or 0)
        if np.isnan(counted[index]) and samples is not None and samples - delays[index] > least:
            delays[index] = samples if slack and not is_exact else round(samples)
    first = next((index for index, start in enumerate(starts) if start is not None), 0)
    return known[0] - Fraction(delays[first] / (rate or 1)) if known else None, delays


def _kiwi(path: Path) -> RawFile:
    """A WAV file in which each short ``data`` chunk follows a ``kiwi`` chunk with its first sample's GPS time."""
    size, rows, stamp = path.stat().st_size, [], (KIWI_OLDEST_FIX, 0, 0)
    with path.open("rb") as file:
        channels, rate = struct.unpack("<22xHI", file.read(28))
        for chunk in wav_chunks(path):
            if chunk.name == "kiwi" and chunk.offset + 10 <= size:
                file.seek(chunk.offset)
                stamp = struct.unpack("<BxII", file.read(10))
            elif chunk.name == "data":
                rows.append((chunk.offset, min(chunk.size, size - chunk.offset) // (2 * channels), *stamp))
    offsets, counts, ages, whole, nanoseconds = np.array(rows, np.int64).reshape(-1, 5)[KIWI_STALE_STAMPS:].T
    is_timed = (ages < KIWI_OLDEST_FIX) & (whole + nanoseconds > 0)
    if is_timed.sum() < 2:
        raise ValueError(
            f"{path} has no GPS fix, so its samples have no exact times. "
            "Record again when the receiver has one, or leave the file out."
        )
    offsets, counts, whole, nanoseconds = (column[is_timed] for column in (offsets, counts, whole, nanoseconds))
    seconds = (whole - whole[0] + WEEK // 2) % WEEK - WEEK // 2 + nanoseconds * 1e-9

    # Blocks that the network dropped, or that have no time, leave gaps of whole blocks.
    steps = np.diff(seconds)
    firsts = np.append(0, np.cumsum(np.rint(steps / np.median(steps)).astype(np.int64) * counts[0]))
    if (np.diff(firsts) <= 0).any():
        raise ValueError(f"The GPS stamps of {path} run backwards. Record again, or leave the file out.")
    frames = int(firsts[-1] + counts[-1])
    knots = np.linspace(0, frames, math.ceil(frames / rate / KIWI_FIT_SECONDS * 2) + 1)
    times = np.array([_fitted(firsts - knot, seconds, KIWI_FIT_SECONDS * rate // counts[0]) for knot in knots])

    start = int(whole[0]) + Fraction(times[0])
    if named := find_stamp(path.stem):  # the name tells which week it was
        start += GPS_EPOCH + round((named.utc - GPS_EPOCH - start) / WEEK) * WEEK
    return RawFile(
        path,
        rate,
        1,
        frames,
        is_iq=channels == 2,
        start=start,
        timing=(knots, times - times[0]),
        centre_frequency=_named_frequency(path, rate) if channels == 2 else None,
        number=np.dtype("<i2"),
        segments=np.stack([firsts, offsets, counts], -1),
    )


def _fitted(distances: np.ndarray, values: np.ndarray, count: int) -> float:
    """The value at distance zero, on a line through the ``count`` nearest points."""
    near = np.argsort(np.abs(distances))[:count]
    return float(np.polyfit(distances[near], values[near], 1)[1])
