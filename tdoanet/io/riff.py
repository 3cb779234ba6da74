"""The chunks of a WAV file, in which recorders keep what libsndfile does not read."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

UNKNOWN_SIZE = 2**32 - 1  # RF64 gives the true size in its ds64 chunk


class Chunk(NamedTuple):
    name: str
    offset: int  # of its content, in bytes
    size: int  # as its header states it, which may be more than the file holds


def chunks(path: Path) -> Iterator[Chunk]:
    """Each chunk of a WAV or RF64 file, up to its end or the first damage. A file of another format has none."""
    with path.open("rb") as file:
        header = file.read(36)
        if header[:4] not in (b"RIFF", b"RF64", b"BW64"):
            return
        file.seek(12)
        while len(head := file.read(8)) == 8 and all(32 <= byte < 127 for byte in head[:4]):
            name, size = struct.unpack("<4sI", head)
            if size == UNKNOWN_SIZE and header[12:16] == b"ds64":
                size = int.from_bytes(header[28:36], "little")
            yield Chunk(name.decode(), file.tell(), size)
            file.seek(size, 1)
            if size % 2 and file.peek(1)[:1] == b"\0":  # not every writer pads to an even size, as it should
                file.seek(1, 1)
