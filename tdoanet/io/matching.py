"""Which channel of which file each sensor recorded."""

import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from tdoanet.io.names import NameFinder, PathFinder, channel_names, listed, match_channels, name_numbers
from tdoanet.io.sensors import Sensors
from tdoanet.io.series import SampleFile

log = logging.getLogger(__name__)

# How field recorders name their mix in an iXML track list: MixL (Sound Devices), TrL (Zoom), or the function L-MIX.
_MIX = re.compile(r"(?i)(?<![a-z])(down)?mix[ _-]?[lr12]?(?![a-z])|^Tr[LR]$")


class Source(NamedTuple):
    sensor: int
    file: SampleFile
    channel: int


def match_sources(
    files: Sequence[SampleFile], sensors: Sensors | None, named: Collection[Path], unreadable: list[Path]
) -> tuple[list[str], list[Source]]:
    """The sensors that have a recording, in the table's order, and their channels.

    Every file in ``named`` must find a sensor; one that merely lay in a folder may be spare.
    """
    if sensors is None:
        if len(files) == 1 and not unreadable:
            sources = [Source(sensor, files[0], channel) for sensor, channel in enumerate(_tracks(files[0]))]
            return channel_names(len(sources)), sources
        return _own_names(files), [Source(index, file, min(_tracks(file))) for index, file in enumerate(files)]

    find, channels = NameFinder(sensors.names), stated_channels(sensors)
    if "file" in sensors.table:
        sources = _by_column(files, sensors, channels)
    elif by_node := _by_node(files, sensors, channels):
        sources = by_node
    elif _is_one_recorder(files, owners := [find(_labels(file.path)) for file in files], sensors, unreadable):
        sources = by_channel(files, sensors)
    else:
        owners = owners if any(owner is not None for owner in owners) else _by_number(files, sensors)
        sources = [
            Source(owner, file, _channel(file, sensors, owner, channels if file.channels > 1 else None))
            for owner, file in zip(owners, files, strict=True)
            if owner is not None
        ]

    used, heard = {source.file for source in sources}, sorted({source.sensor for source in sources})
    spare = [file.path for file in files if file not in used]
    excused = {find(_labels(path)) for path in unreadable}.union(heard)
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
    sources = [Source(renumbered[sensor], file, channel) for sensor, file, channel in sources]
    return [sensors.names[sensor] for sensor in heard], sources


def _labels(path: Path) -> list[str]:
    """Where a sensor's name may stand: AudioMoths name files by time alone, so people name the folders."""
    return [path.stem, *path.parts[-2:-4:-1]]


def _own_names(files: Sequence[SampleFile]) -> list[str]:
    stems = [file.path.stem for file in files]
    if len(set(stems)) == len(stems):
        return stems
    common = os.path.commonpath([file.path.absolute() for file in files])
    return [file.path.absolute().relative_to(common).as_posix() for file in files]


def _is_one_recorder(
    files: Sequence[SampleFile], owners: list[int | None], sensors: Sensors, unreadable: list[Path]
) -> bool:
    """Whether the sensors are the channels of one file, or of a series of such files."""
    if len(files) == 1 and not unreadable:
        return True
    if set(owners) >= set(range(len(sensors.names))) or (unreadable and set(owners) != {None}):
        return False
    return all(file.channels >= len(sensors.names) for file in files)


def _by_number(files: Sequence[SampleFile], sensors: Sensors) -> list[int | None]:
    """The owners of a recorder's one file a channel, as of ``take_Tr3.wav`` by ``Mic 3``, if all the numbers match."""
    own, theirs = name_numbers([file.path.stem for file in files]) or [], name_numbers(sensors.names) or []
    return [theirs.index(number) for number in own] if own and set(own) == set(theirs) else [None] * len(files)


def _tracks(file: SampleFile) -> dict[int, str]:
    """Each channel that is not part of a mix, and its name in the file's iXML track list, if it has one."""
    tracks = dict.fromkeys(range(file.channels), "")
    if file.channels < 2 or b"<TRACK_LIST>" not in (xml := file.chunk("iXML")):
        return tracks
    from wavinfo.wave_ixml_reader import WavIXMLFormat

    try:
        entries = list(WavIXMLFormat(xml.strip(b"\0 \r\n")).track_list)
    except (SyntaxError, AttributeError):  # XML that lxml cannot recover, or only as far as before the list
        return tracks
    mix = set()
    for position, track in enumerate(entries):
        channel = int(track.interleave_index) - 1 if track.interleave_index.strip().isdecimal() else position
        if channel in tracks:
            tracks[channel] = track.name.strip()
            if _MIX.search(tracks[channel]) or _MIX.search(track.function):
                mix.add(channel)
    return {channel: name for channel, name in tracks.items() if channel not in mix} or tracks


def by_channel(files: Sequence[SampleFile], sensors: Sensors) -> list[Source]:
    """Where the sensors are the channels of each of ``files``."""
    stated = stated_channels(sensors)
    layouts: dict[tuple[object, ...], list[int]] = {}
    sources = []
    for file in files:
        tracks = _tracks(file)
        if (layout := (file.channels, *tracks.items())) not in layouts:
            given = [_channel(file, sensors, row, stated) for row in range(len(stated or ()))]
            layouts[layout] = given or _match_tracks(file, tracks, sensors)
        sources += [Source(sensor, file, channel) for sensor, channel in enumerate(layouts[layout])]
    return sources


def _match_tracks(file: SampleFile, tracks: dict[int, str], sensors: Sensors) -> list[int]:
    """Each sensor's channel: by the track's name, by its number, or in order."""
    names, usable = sensors.names, list(tracks)
    by_name = {name.casefold(): channel for channel, name in tracks.items()}
    by_number = dict(zip(name_numbers(list(tracks.values())) or [], usable, strict=False))
    numbers = name_numbers(names) or []
    if len(by_name) == len(tracks) and all(name.casefold() in by_name for name in names):
        channels = [by_name[name.casefold()] for name in names]
    elif numbers and set(numbers) <= set(by_number):  # an input that was not armed has no channel
        channels = [by_number[number] for number in numbers]
    elif numbers and max(numbers) > len(usable) and {number - 1 for number in numbers} <= set(usable):
        channels = [number - 1 for number in numbers]  # counted with the mix
    elif (places := match_channels(len(usable), names)) is not None:
        channels = [usable[place] for place in places]
    else:
        raise ValueError(
            f"{file.path} has {len(usable)} channel(s){' beside its mix' if len(usable) < file.channels else ''}, but "
            f"{sensors.path} has {len(names)} sensors: {listed(names)}. Give the table a row for each channel, or a "
            "channel column."
        )
    if unused := [str(channel + 1) for channel in usable if channel not in channels]:
        log.warning(f"{file.path}: {sensors.path} has no sensor for channel {listed(unused)}, which is not used.")
    return channels


def _by_column(files: Sequence[SampleFile], sensors: Sensors, stated: list[float] | None) -> list[Source]:
    find, taken = PathFinder(file.path for file in files), Counter[int]()
    sources = []
    for sensor, cell in enumerate(sensors.table.text("file", required=False)):
        for index in find(cell, beginning=True) if cell else []:
            sources.append(Source(sensor, files[index], _channel(files[index], sensors, sensor, stated, taken[index])))
            taken[index] += 1  # rows that name the same file take its channels in order
    return sources


def _by_node(files: Sequence[SampleFile], sensors: Sensors, stated: list[float] | None) -> list[Source]:
    """Files that bear a node's name, and have a channel for each of its sensors."""
    if sensors.nodes is None:
        return []
    rows: dict[str, list[int]] = {}
    for sensor, (name, node) in enumerate(zip(sensors.names, sensors.nodes.names, strict=True)):
        rows.setdefault(node or name, []).append(sensor)
    find, groups = NameFinder(list(rows)), list(rows.values())
    owned = [(file, groups[owner]) for file in files if (owner := find(_labels(file.path))) is not None]
    if len({own[0] for _, own in owned}) < 2 or any(file.channels < len(own) for file, own in owned):
        return []
    return [
        Source(sensor, file, _channel(file, sensors, sensor, stated, taken))
        for file, own in owned
        for taken, sensor in enumerate(own)
    ]


def stated_channels(sensors: Sensors) -> list[float] | None:
    """The channels, from 0, that the table's column gives. It counts from 1, or from 0 if one of them is 0."""
    if not sensors.table.has_values("channel"):
        return None
    numbers = name_numbers(sensors.table.text("channel").to_list()) or sensors.table.numbers("channel").tolist()
    first = min(*numbers, 1)
    return [number - first for number in numbers]


def _channel(file: SampleFile, sensors: Sensors, sensor: int, stated: list[float] | None, taken: int = 0) -> int:
    """The channel that the table states, or else the first that earlier rows have not ``taken``."""
    if stated is None:
        if taken >= len(tracks := list(_tracks(file))):
            raise sensors.table.error(sensor, "file", f"has only {len(tracks)} channel(s), which earlier rows take")
        return tracks[taken]
    if stated[sensor] not in range(file.channels):
        raise sensors.table.error(sensor, "channel", f"is not one of the {file.channels} channel(s) of {file.path}")
    return int(stated[sensor])
