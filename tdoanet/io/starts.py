"""When each recording began, from its name and its metadata."""

import logging
import re
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from tdoanet.io.audio import AudioFile
from tdoanet.io.names import listed
from tdoanet.io.series import SampleFile
from tdoanet.io.stamps import Stamp, find_in_name, find_stamp, read_stamp

log = logging.getLogger(__name__)

# Names hold whole seconds, so metadata that agrees with them this closely is the same clock with more digits.
SAME_CLOCK_SECONDS = 2
ZONE_STEP, WIDEST_ZONE = 900, 14 * 3600  # seconds
FLAC_HEADER_BYTES = 8192
_REMEDY = "Give the sensor table a start column, or name the files like A3_20240501_053000.250.wav."
# Digits that may be a time in a spelling that is not understood: 05-10-00, 05h10, 051000, 0308_0510, 1741410600.
_TIME_LIKE = re.compile(
    r"(?<!\d)\d\d?([-_:.])\d\d\1\d\d(?:[-_:. T]*\d+)*|\d\d?h\d\d[\dms]*"
    r"|(?<![^\W_T])(?:([01]\d|2[0-3])[0-5]\d[0-5]\d|(19|20)\d{6}|\d{10,}|\d{4,8}[-_T]\d{4,6})(?:[-_.]\d+)*(?![^\W_TZ])"
)


class Starts(NamedTuple):
    stamps: list[Stamp]  # one a file; all have a zone, or none has
    basis: str | None  # where they were found; None if the files are only taken to start together


def start_times(files: Sequence[SampleFile], owners: Sequence[str]) -> Starts:
    """Each file's start. ``owners`` are the names of the files' sensors, whose digits are no times."""
    named, tagged = _named(files, owners), _tagged(files)
    # A program that splits a recording may copy its metadata, start and all, to every part.
    repeats = Counter(zip(owners, tagged, strict=True))
    is_stale = [bool(owner) and repeats[owner, tag] > 1 for owner, tag in zip(owners, tagged, strict=True)]
    # Timecode need not be the time of day, but it is the finer clock if it keeps one distance from every name.
    gaps = [tag.written - name.written for name, tag in zip(named, tagged, strict=True) if name and tag]
    is_timecode = len(gaps) == len(files) and 0 < max(gaps) - min(gaps) < SAME_CLOCK_SECONDS
    common_gap = min(gaps) if is_timecode else None

    stamps, sources = [], set()
    for file, name, tag, stale in zip(files, named, tagged, is_stale, strict=True):
        if file.start is not None:
            stamp: Stamp | None = Stamp(file.start, 0, Fraction(0))
        else:
            stamp = _combine(name, tag, common_gap, stale) if name and tag else name or tag
        if stamp:
            sources.add("names" if name and stamp.written == name.written else "metadata")
        stamps.append(stamp and _starts_on_stamp(file, stamp))
    known = _in_one_frame(files, stamps)
    basis = f"their {' and '.join(sorted(sources, reverse=True))}"
    if len(known) == len(files):
        return Starts(known, basis)

    unknown = [(file, owner) for file, owner, stamp in zip(files, owners, stamps, strict=True) if stamp is None]
    names = listed([file.path.name for file, _ in unknown])
    if len({stamp.utc for stamp in known}) > 1:
        raise ValueError(
            f"The recordings start at different times, but there is none in the name or metadata of {names}. {_REMEDY}"
        )
    unread = {tuple(match[0] for match in _TIME_LIKE.finditer(_without(file, owner))) for file, owner in unknown}
    if len(unread) > 1 or (known and unread != {()}):
        raise ValueError(f"The names of {names} differ in what may be start times, in an unknown form. {_REMEDY}")
    if known:
        log.warning(f"No start time was found for {names}: taken to be that of the other recordings.")
        return Starts(known[:1] * len(files), basis)
    return Starts([Stamp(Fraction(0), None, Fraction(0))] * len(files), None)


def _without(file: SampleFile, owner: str) -> str:
    return re.sub(rf"(?i)(?<!\d){re.escape(owner)}(?!\d)", "/", file.path.stem, count=1) if owner else file.path.stem


def _combine(name: Stamp, tag: Stamp, common_gap: Fraction | None, is_stale: bool) -> Stamp:
    """One start from both, as the name's zone would write it: the finer digits, and the zone of whichever has one."""
    gap = tag.written - name.written
    hours = round((gap if common_gap is None else common_gap) / ZONE_STEP) * ZONE_STEP
    agrees = common_gap is not None or (abs(gap - hours) < SAME_CLOCK_SECONDS and abs(hours) <= WIDEST_ZONE)
    if is_stale or not agrees:
        return name._replace(zone=tag.zone if name.zone is None else name.zone)
    zone = name.zone if name.zone is not None or tag.zone is None else tag.zone - hours
    # An editor may write whole seconds with six places, so a name's own fraction outranks those.
    is_name_finer = name.step < tag.step or (name.written.denominator > 1 and tag.written.denominator == 1)
    return name._replace(zone=zone) if is_name_finer else Stamp(tag.written - hours, zone, tag.step)


def _starts_on_stamp(file: SampleFile, stamp: Stamp) -> Stamp:
    """An AudioMoth, and a Song Meter that follows GPS, wait for a whole second before they start each file."""
    is_audiomoth = isinstance(file, AudioFile) and re.search("AudioMoth|^Recorded at", " ".join(file.tags.values()))
    return stamp._replace(step=Fraction(0)) if is_audiomoth or "$" in file.path.stem else stamp


def _in_one_frame(files: Sequence[SampleFile], stamps: list[Stamp | None]) -> list[Stamp]:
    """The known stamps. Those without a zone are in the zone of the others."""
    known = [stamp for stamp in stamps if stamp]
    zones = {stamp.zone for stamp in known} - {None}
    if len(zones) > 1 and (
        lacking := [f.path.name for f, s in zip(files, stamps, strict=True) if s and s.zone is None]
    ):
        raise ValueError(
            f"The recordings are in several time zones, and {listed(lacking)} state none. Put the zone in the name, "
            "like A3_20240501_053000+0100.wav, or give the sensor table a start column."
        )
    return [stamp._replace(zone=min(zones)) for stamp in known] if len(zones) == 1 else known  # type: ignore[type-var]


def _named(files: Sequence[SampleFile], owners: Sequence[str]) -> list[Stamp | None]:
    matches = [find_in_name(file.path.stem) for file in files]
    tails = [
        match["tail"] if match and match["tail"] not in re.findall(r"\d+", owner) else None
        for match, owner in zip(matches, owners, strict=True)
    ]
    are_fractions = _are_fractions(files, owners, tails)
    return [
        read_stamp(match, tail if are_fractions else None) if match else _hexadecimal(file, owner)
        for file, owner, match, tail in zip(files, owners, matches, tails, strict=True)
    ]


def _are_fractions(files: Sequence[SampleFile], owners: Sequence[str], tails: list[str | None]) -> bool:
    """Whether the digits in ``053000_250`` are a fraction of a second, as on a Song Meter, or only count the files."""
    series: dict[str, list[int]] = {}
    for owner, tail in zip(owners, tails, strict=True):
        if tail:
            series.setdefault(owner, []).append(int(tail))
    lengths, numbers = {len(tail) for tail in tails if tail}, sorted({int(tail) for tail in tails if tail})
    is_decimal = lengths <= {3, 6}
    if len(numbers) < 2:
        return is_decimal
    if all(owner and len(own) > 1 and (np.diff(sorted(own)) == 1).all() for owner, own in series.items()):
        return False
    counts_channels = numbers[0] <= 1 and numbers[-1] - numbers[0] + 1 == len(numbers) and all(tails)
    if counts_channels != is_decimal:
        return is_decimal
    if counts_channels or len(series) > 1 or "" in series:
        example = next(file.path.name for file, tail in zip(files, tails, strict=True) if tail)
        raise ValueError(f"The digits after the time in names like {example} may be part of it, or not. {_REMEDY}")
    return False


def _hexadecimal(file: SampleFile, owner: str) -> Stamp | None:
    """AudioMoths before firmware 1.2.1 name a file by its Unix time."""
    match = re.search(r"(?:^|_)([56][0-9A-F]{7})$", _without(file, owner))
    if match is None or (match[1].isdecimal() and file.path.suffix != ".WAV"):
        return None
    return Stamp(Fraction(int(match[1], 16)), 0, Fraction(0))


def _flac_header(file: AudioFile) -> bytes:
    if file.format != "FLAC":
        return b""
    with file.path.open("rb") as opened:
        return opened.read(FLAC_HEADER_BYTES)


def _soundtrap_log(file: AudioFile) -> str:
    """A SoundTrap's start, from the log that is unpacked beside the recording."""
    try:
        root = ElementTree.parse(file.path.with_suffix(".log.xml")).getroot()
    except (OSError, ElementTree.ParseError):
        return ""
    streams = {one.get("ID") for one in root.iter("CFG") if (one.findtext("SUFFIX") or "").strip() == "wav"}
    events = (event for event in root.iter("PROC_EVENT") if not streams or event.get("ID") in streams)
    facts = {name: value for event in events for handler in event for name, value in handler.items()}
    whole, zone = find_in_name(facts.get("SamplingStartTimeUTC", "")), "Z"
    if whole is None:  # older host programs write it in the computer's own form
        whole, zone = find_in_name(file.path.stem), ""
    microseconds = re.match(r"\s*(\d+) ?us", facts.get("SamplingStartTimeSubS", ""))
    if whole is None or microseconds is None:
        return ""
    digits = "".join(whole.group("month", "day", "hour", "minute", "second"))
    return f"20{whole['year'][-2:]}{digits}.{microseconds[1]:0>6}{zone}"


def _sdr_chunk(file: AudioFile) -> str:
    """SpectraVue's chunk opens with a Windows SYSTEMTIME."""
    fields = struct.unpack("<2H2x5H", file.chunk("auxi")[:16].ljust(16))
    return "{:04}-{:02}-{:02}T{:02}:{:02}:{:02}.{:03}".format(*fields)


def _comment(file: AudioFile) -> str:
    return file.tags.get("comment", "")


class _Format(NamedTuple):
    text: Callable[[AudioFile], str | bytes]  # where in a file to look
    pattern: str = "(.+)"
    stamp: str = r"\1"  # the pattern's groups, put in the order of ISO 8601


# Where each recorder or program keeps the start. The first that a file has is used, and then its Broadcast WAV header.
FORMATS = {
    "OpenSoundscape": _Format(_comment, r'^opso_metadata.*"recording_start_time": ?"([^"]+)'),
    "GUANO": _Format(lambda file: file.chunk("guan"), r"(?m)^Timestamp *:(.+)"),
    "Song Meter": _Format(lambda file: file.chunk("wamd"), r"(?s)\x05\x00.{4}(\d{4}-[\d\- T:.+Z]+)"),
    "AudioMoth": _Format(
        _comment, r"Recorded at ([\d:.]+) (\d\d)/(\d\d)/(\d{4})(?: \(UTC([+-][\d:]+))?", r"\4-\3-\2T\1Z\5"
    ),
    "Frontier Labs": _Format(_flac_header, r"RecordingStart=([\d\- T:.+Z]{19,})"),
    "SoundTrap": _Format(_soundtrap_log),
    "HDSDR, SDRuno": _Format(_sdr_chunk),
}


def _described(file: AudioFile) -> Stamp | None:
    for where, pattern, order in FORMATS.values():
        text = where(file)
        match = re.search(pattern, text if isinstance(text, str) else text.decode("latin_1"))
        if match and (stamp := find_stamp(match.expand(order))):
            return stamp
    return None


def _tagged(files: Sequence[SampleFile]) -> list[Stamp | None]:
    audio = [file for file in files if isinstance(file, AudioFile)]
    broadcast = {file: times for file in audio if (times := _broadcast(file))}
    # With no time reference, a Broadcast WAV has only its time of creation. That is a recorder's start, but tracks
    # exported from an editor, which all have one length, were created in turn and belong together.
    has_references = any(first_sample.written % 86_400 for first_sample, _ in broadcast.values())
    by_creation = not has_references and len({file.frames for file in files}) > 1
    stamps: dict[SampleFile, Stamp | None] = {
        file: _described(file)
        or (broadcast[file][by_creation] if file in broadcast else find_stamp(file.tags.get("date", "")))
        for file in audio
    }
    return [stamps.get(file) for file in files]


def _broadcast(file: AudioFile) -> tuple[Stamp, Stamp] | None:
    """The times of a Broadcast WAV's first sample and of its creation (EBU Tech 3285)."""
    if not (chunk := file.chunk("bext")):
        return None
    from wavinfo.wave_bext_reader import WavBextReader

    header = WavBextReader(chunk.ljust(602, b"\0"), "latin_1")  # the size of the fixed fields
    date, time = (re.sub(r"\D", "", text) for text in (header.originator_date, header.originator_time))
    midnight = find_stamp(f"{date}T000000") or Stamp(Fraction(0), None, Fraction(1))
    sample = Fraction(1, file.sample_rate)
    first_sample = Stamp(midnight.written + header.time_reference * sample, None, sample)
    return first_sample, find_stamp(f"{date}T{time}") or midnight
