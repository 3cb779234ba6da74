"""Which channel of which file each sensor recorded."""

import logging
import operator
import os
from collections.abc import Collection
from itertools import accumulate
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from tdoanet.io.audio import AudioFile
from tdoanet.io.names import channel_names, find_name, listed, match_channels
from tdoanet.io.sensors import Sensors

log = logging.getLogger(__name__)


class Source(NamedTuple):
    sensor: int
    file: AudioFile
    channel: int


def match_sources(
    files: list[AudioFile], sensors: Sensors | None, named: Collection[Path], unreadable: list[Path]
) -> tuple[list[str], list[Source]]:
    """The sensors that have a recording, in the table's order, and their channels.

    Every file in ``named`` must find a sensor; one that merely lay in a folder may be spare.
    """
    if sensors is None:
        if len(files) == 1 and not unreadable:
            sources = [Source(channel, files[0], channel) for channel in range(files[0].channels)]
            return channel_names(len(sources)), sources
        return _own_names(files), [Source(index, file, 0) for index, file in enumerate(files)]

    if "file" in sensors.table:
        sources = _by_column(files, sensors)
    elif _is_one_recorder(files, sensors, unreadable):
        sources = [source for file in files for source in _by_channel(file, sensors)]
    else:
        owners = ((find_name(_labels(file.path), sensors.names), file) for file in files)
        sources = [Source(owner, file, _channel(file, sensors, owner)) for owner, file in owners if owner is not None]

    used, heard = {source.file for source in sources}, sorted({source.sensor for source in sources})
    spare = [file.path for file in files if file not in used]
    excused = {find_name(_labels(path), sensors.names) for path in unreadable}.union(heard)
    silent = [name for sensor, name in enumerate(sensors.names) if sensor not in excused]
    if spare and (silent or any(path in named for path in spare)):
        raise ValueError(
            f"No sensor of {sensors.path} matches {listed([str(path) for path in spare], 3)}"
            f"{f', and no recording matches {listed(silent)}' if silent else ''}. Put each sensor's name in its "
            "file's name, add a file column to the table, or leave the file out."
        )
    if spare:
        log.warning(f"Not used, as {sensors.path} has no such sensor: {listed([path.name for path in spare])}.")
    if silent:
        log.warning(f"No recording was found for these sensors of {sensors.path}: {listed(silent)}.")
    renumbered = {sensor: index for index, sensor in enumerate(heard)}
    sources = [source._replace(sensor=renumbered[source.sensor]) for source in sources]
    return [sensors.names[sensor] for sensor in heard], sources


def _labels(path: Path) -> list[str]:
    """Where a sensor's name may stand: AudioMoths name files by time alone, so people name the folders."""
    return [path.stem, *[folder.name for folder in path.parents][:2]]


def _own_names(files: list[AudioFile]) -> list[str]:
    stems = [file.path.stem for file in files]
    if len(set(stems)) == len(stems):
        return stems
    common = os.path.commonpath([file.path.absolute() for file in files])
    return [file.path.absolute().relative_to(common).as_posix() for file in files]


def _is_one_recorder(files: list[AudioFile], sensors: Sensors, unreadable: list[Path]) -> bool:
    """Whether the sensors are the channels of one file, or of a series of such files."""
    if len(files) == 1 and not unreadable:
        return True
    owners = {find_name(_labels(file.path), sensors.names) for file in files}
    if owners >= set(range(len(sensors.names))) or (unreadable and owners != {None}):
        return False
    return all(file.channels >= len(sensors.names) for file in files)


def _by_channel(file: AudioFile, sensors: Sensors) -> list[Source]:
    rows = range(len(sensors.names))
    if "channel" in sensors.table:
        return [Source(sensor, file, _channel(file, sensors, sensor)) for sensor in rows]
    channels = match_channels(file.channels, sensors.names)
    if channels is None:
        raise ValueError(
            f"{file.path} has {file.channels} channel(s), but {sensors.path} has {len(rows)} sensors: "
            f"{listed(sensors.names)}. Give the table a row for each channel, or name the rows by channel number."
        )
    if len(channels) < file.channels:
        unused = [str(channel + 1) for channel in range(file.channels) if channel not in channels]
        log.warning(f"{file.path}: {sensors.path} has no sensor for channel {listed(unused)}, which is not used.")
    return [Source(sensor, file, channel) for sensor, channel in enumerate(channels)]


def _by_column(files: list[AudioFile], sensors: Sensors) -> list[Source]:
    sources: list[Source] = []
    for sensor, cell in enumerate(sensors.table.text("file", required=False)):
        for file in files_called(cell, files) if cell else []:
            # Rows that name the same file take its channels in order.
            following = sum(source.file is file for source in sources)
            sources.append(Source(sensor, file, _channel(file, sensors, sensor, following)))
    return sources


def files_called(text: str, files: Collection[AudioFile]) -> list[AudioFile]:
    """The files that a table's cell means: those whose paths end most like it, with or without the suffix."""
    wanted = [part.casefold() for part in reversed(PureWindowsPath(text).parts)]

    def likeness(file: AudioFile) -> int:
        parts = [part.casefold() for part in reversed(file.path.absolute().parts)]
        if wanted[:1] == [file.path.stem.casefold()]:
            parts[0] = wanted[0]
        return sum(accumulate(map(operator.eq, wanted, parts), operator.and_))

    scores = {file: likeness(file) for file in files}
    best = max(scores.values())
    return [file for file, score in scores.items() if score == best > 0]


def _channel(file: AudioFile, sensors: Sensors, sensor: int, default: int = 0) -> int:
    """The channel that the table's column gives, counted there from 1, or from 0 if one of them is 0."""
    table = sensors.table
    if "channel" not in table or (file.channels == 1 and "file" not in table):
        if default >= file.channels:
            raise table.error(sensor, "file", f"has only {file.channels} channel(s), which earlier rows take")
        return default
    numbers = table.numbers("channel")
    channel = numbers[sensor] - (numbers.min() > 0)
    if channel not in range(file.channels):
        raise table.error(sensor, "channel", f"is not one of the {file.channels} channel(s) of {file.path}")
    return int(channel)
