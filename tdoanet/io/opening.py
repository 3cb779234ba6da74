"""From paths to `Recordings`: opening the files, matching them to sensors, and placing each in time."""

import logging
from collections.abc import Iterable
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import numpy as np

from tdoanet.atomic import reading
from tdoanet.io import radio as receivers
from tdoanet.io.audio import AUDIO_SUFFIXES, AudioFile, audio_files
from tdoanet.io.folders import TABLE_SUFFIXES
from tdoanet.io.matching import Source, match_sources
from tdoanet.io.names import listed
from tdoanet.io.recordings import Recordings, SensorChannel
from tdoanet.io.sensors import Sensors, read_sensors, sensors_at
from tdoanet.io.series import SampleFile, Series, join
from tdoanet.io.stamps import Stamp
from tdoanet.io.starts import Starts, start_times
from tdoanet.io.tables import FilePath, as_paths
from tdoanet.io.times import TICKS
from tdoanet.io.timing import follow_logs

log = logging.getLogger(__name__)

SUFFIXES = AUDIO_SUFFIXES | receivers.RADIO_SUFFIXES
MAX_CHANNELS = 10_000
# A recorder's next file may start this many seconds before its last ends, as names hold whole seconds.
SPLIT_SECONDS = 1
SHOWN_FILES = 24


def read_recordings(
    paths: FilePath | Iterable[FilePath],
    sensors: Sensors | FilePath | None = None,
    *,
    iq: bool | None = None,
    rate: float | None = None,
    format: str | None = None,
    radio: bool = False,
) -> Recordings:
    """Open one multichannel file, a file a sensor, or a folder, and match what they hold to ``sensors``.

    Files are aligned by the sensor table's ``start`` column, or else by the times in their names or metadata. Without
    a table, channels are named 1, 2, ... and files by their names, and SigMF files give their own positions. An audio
    file that cannot be read is left out, with a warning, as long as two sensors remain.

    ``iq`` says whether an audio file's two channels are I and Q. By default they are if the file says so or, for a
    ``radio`` signal, if each receiver has such a file. Raw IQ files whose names do not tell need a ``rate`` in
    hertz, and a ``format`` such as ``"cs16"``.
    """
    if sensors is not None and not isinstance(sensors, Sensors):
        sensors = read_sensors(sensors)
    given = as_paths(paths)
    files, unreadable = _open_all(given, rate, format)
    _settle_iq(files, iq, radio and not (sensors is not None and "channel" in sensors.table))
    names, sources = match_sources(files, sensors, named=set(given), unreadable=unreadable)
    if not 2 <= len(names) <= MAX_CHANNELS:
        raise ValueError(
            f"{listed([str(path) for path in given], 3)}: {len(names)} sensor(s) found, but from 2 to {MAX_CHANNELS:,} "
            "are needed. Give a multichannel file, or a file for each sensor."
        )
    recorders: dict[int, list[SampleFile]] = {}
    for file, sensor in {source.file: source.sensor for source in sources}.items():
        recorders.setdefault(sensor, []).append(file)
    for own in recorders.values():
        follow_logs(own)
    stamps, basis = _starts(names, sources, sensors)
    origin = min(stamp.utc for stamp in set(stamps))
    zones = {stamp.zone for stamp in stamps if stamp.zone is not None}
    if sensors is None and len(files) > 1 and all(file.location for file in files):
        sensors = sensors_at(given[0], names, [file.location or () for file in files])
    recordings = Recordings(names, _tracks(names, sources, stamps, origin), origin if basis else None, zones, sensors)
    for path in [*recordings.paths, *unreadable]:
        reading(path)
    _require_overlap(recordings, basis)
    _show(recordings, basis)
    return recordings


def is_recording(path: FilePath) -> bool:
    """Whether a path is for `read_recordings`, and so neither a table nor a folder of tables."""
    if Path(path).is_dir():
        has_sound = any(one.is_file() and is_recording(one) for one in Path(path).rglob("*"))
        return has_sound or not audio_files(path, TABLE_SUFFIXES)
    return Path(path).suffix.lower() in SUFFIXES | {".bin"} or receivers.raw_format(Path(path), None) is not None


def _open_all(given: list[Path], rate: float | None, format: str | None) -> tuple[list[SampleFile], list[Path]]:
    paths: dict[Path, Path] = {}
    for path in given:
        found = [path]
        if path.is_dir():
            found = audio_files(path, SUFFIXES | receivers.BINARY_SUFFIXES)
            found = [one for one in found if one.suffix.lower() in SUFFIXES or receivers.raw_format(one, format)]
        if not path.exists():
            raise ValueError(f"Cannot read the recording {path}: there is no such file or folder.")
        if not found:
            raise ValueError(f"{path} holds no WAV, FLAC, MP3, Ogg, SigMF or raw IQ files.")
        found = [one.with_suffix(receivers.SIGMF_META) if one.suffix == receivers.SIGMF_DATA else one for one in found]
        paths |= {file.resolve(): file for file in found}
    if not paths:
        raise ValueError("No recordings were given.")
    files: list[SampleFile] = []
    errors = {}
    for real, path in paths.items():
        if real.with_stem(f"{real.stem}_SYNC") in paths:  # an AudioMoth's copy that follows GPS
            continue
        if received := receivers.open_radio(path, rate, format):
            files.append(received)
            continue
        try:
            files.append(AudioFile(path))
        except ValueError as error:
            errors[path] = error
    # A SigMF description may point at a WAV or raw file beside it, which is then no recording of its own.
    described = {data.resolve() for file in files if (data := getattr(file, "data_path", None)) and data != file.path}
    files = [file for file in files if not described or file.path.resolve() not in described]
    if errors and sum(file.channels for file in files) < 2:
        raise next(iter(errors.values()))
    for failure in errors.values():
        log.warning(f"{failure} It is left out.")
    return files, list(errors)


def _settle_iq(files: list[SampleFile], iq: bool | None, radio: bool) -> None:
    audio = [file for file in files if isinstance(file, AudioFile)]
    if iq is None:
        is_likely = radio or any(file.is_iq for file in files) or any(map(receivers.says_iq, audio))
        iq = is_likely and len(files) > 1 and all(file.channels == 2 for file in audio)
    for file in audio if iq else []:
        receivers.take_as_iq(file)
    if len(kinds := {file.is_iq: file.path for file in files}) > 1:
        raise ValueError(f"{kinds[True]} holds I and Q, and {kinds[False]} does not. Give recordings of one kind.")


def _starts(names: list[str], sources: list[Source], sensors: Sensors | None) -> Starts:
    """The start of each source."""
    if sensors is not None and sensors.table.has_values("start"):
        if len(sources) > len(names):
            raise ValueError(
                f"{sensors.path} gives each sensor one start, but some have several recordings. "
                "Give one for each, or remove the column so that the files' names are used."
            )
        ticks, form = sensors.table.times_and_form("start")
        stated = dict(zip(sensors.names, ticks.to_list(), strict=True))
        if form.period and max(stated.values()) - min(stated.values()) > form.period // 2:  # around midnight
            stated = {name: start + form.period * (start < form.period // 2) for name, start in stated.items()}
        written = (Fraction(stated[names[source.sensor]], TICKS) + (form.east or 0) for source in sources)
        return Starts([Stamp(start, form.east, Fraction(0)) for start in written], sensors.path.name)
    owners = {source.file: names[source.sensor] if sensors else "" for source in sources}
    stamps, basis = start_times(list(owners), list(owners.values()))
    by_file = dict(zip(owners, stamps, strict=True))
    return Starts([by_file[source.file] for source in sources], basis)


def _tracks(names: list[str], sources: list[Source], stamps: list[Stamp], origin: Fraction) -> list[SensorChannel]:
    own: dict[tuple[int, int], list[tuple[SampleFile, Stamp]]] = {}
    for (sensor, file, channel), stamp in zip(sources, stamps, strict=True):
        own.setdefault((sensor, channel), []).append((file, stamp))
    joined: dict[tuple[object, ...], list[Series]] = {}  # the channels of one recorder share their series
    tracks = []
    for (sensor, channel), files in sorted(own.items()):
        if (key := (files[0][1], *(file for file, _ in files))) not in joined:
            timed = sorted(((file, stamp.utc - origin, stamp.step) for file, stamp in files), key=lambda one: one[1])
            for (before, earlier, _), (after, start, _) in pairwise(timed):
                if start == earlier or start < earlier + before.duration - SPLIT_SECONDS:
                    raise ValueError(
                        f"{before.path} and {after.path} both match the sensor {names[sensor]!r}, at the same time. "
                        "Leave one out, or name each sensor's file in a file column of the sensor table."
                    )
            joined[key] = join(timed)
        tracks += [SensorChannel(sensor, series, channel) for series in joined[key]]
    return tracks


def _require_overlap(recordings: Recordings, basis: str | None) -> None:
    """Refuse a sensor that never records together with the others."""
    order = np.argsort(recordings.starts)
    starts, ends, owners = recordings.starts[order], recordings.ends[order], recordings.owners[order]
    session = np.cumsum(np.append(0, starts[1:] >= np.maximum.accumulate(ends)[:-1]))  # of tracks that overlap
    hub = np.bincount(np.unique(np.stack([session, owners]), axis=1)[0]).argmax()
    is_linked = np.isin(owners, owners[session == hub])
    is_linked = np.isin(owners, owners[np.isin(session, session[is_linked])])
    if not is_linked.all():
        one, other = is_linked.argmin(), (session == hub).argmax()
        paths = [recordings.tracks[order[index]].series.files[0].path for index in (one, other)]
        raise ValueError(
            f"{paths[0]} does not overlap in time with {paths[1]}: going by {basis or 'their clocks'}, they run from "
            f"{starts[one]:.10g} to {ends[one]:.10g} s and from {starts[other]:.10g} to {ends[other]:.10g} s. "
            "Check the start times and their time zones, or leave one out."
        )


def _show(recordings: Recordings, basis: str | None) -> None:
    tracks, names, centre = recordings.tracks, recordings.names, recordings.centre_frequency
    kind = f"{recordings.sample_rate} Hz{' IQ' * recordings.is_iq}{f' round {centre:.10g} Hz' if centre else ''}"
    corrected = ", corrected by the sensor table's clocks" if recordings.clocks else ""
    if len(recordings.files) == 1:
        matches = listed([f"{channel + 1} is {names[sensor]}" for sensor, _, channel in tracks], SHOWN_FILES)
        renamed = any(names[sensor] != str(channel + 1) for sensor, _, channel in tracks)
        size = f"{len(tracks)} channels, {float(recordings.files[0].duration):g} s at {kind}{corrected}"
        log.info(f"{recordings.files[0].path}: {size}{f'; channel {matches}' if renamed else ''}.")
        return
    aligned = f"aligned by {basis}" if basis else "taken to start together, as they give no start times"
    lines = [f"{len(names)} sensors at {kind}, {aligned}{corrected}:"]
    for (sensor, series, channel), start, end in zip(tracks[:SHOWN_FILES], recordings.starts, recordings.ends):  # noqa: B905
        file = series.files[0]
        facts = [
            file.path.name + f" and {len(series.files) - 1} more, end to end" * (len(series.files) > 1),
            f"channel {channel + 1} of {file.channels}" * (file.channels > 1),
            f"from {file.sample_rate} Hz" * (file.sample_rate != recordings.sample_rate),
            f"tuned to {file.centre_frequency:.10g} Hz" if file.centre_frequency not in (None, centre) else "",
            f"{start:.10g} to {end:.10g} s",
        ]
        lines.append(f"  {names[sensor]:{max(map(len, names))}}  {', '.join(filter(None, facts))}")
    if len(tracks) > SHOWN_FILES:
        lines.append(f"  and {sum(len(track.series.files) for track in tracks[SHOWN_FILES:])} more files")
    log.info("\n".join(lines))
