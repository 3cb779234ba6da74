"""What ``--resume`` goes on from: the rows of each finished task, kept beside the output until the run ends.

The folder ``FILE.resume`` holds ``run.json``, which says what is being run, and ``rows``, a record a task: its length
in eight bytes, then its rows as Arrow IPC compressed by zlib. A record that a kill or a power cut left unfinished
fails zlib's checksum, and its task is run again. The output itself is never read back: it is written anew from these.
"""

import glob
import hashlib
import io
import json
import logging
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl
import torch

from tdoanet.atomic import replacing
from tdoanet.io.names import listed
from tdoanet.io.writers import sole_writer

log = logging.getLogger(__name__)

LENGTH_BYTES = 8
# A file up to this many bytes, such as a table, is known by its contents; a larger one by its size and date.
HASHED_BYTES = 2**20

Description = dict[str, dict[str, Any]]


def describe(inputs: Iterable[object], options: Mapping[str, object], folder: Path) -> Description:
    """All that decides a run's rows. Inputs that are no files are passed over; files are named from ``folder``."""
    paths = [Path(one) for one in inputs if isinstance(one, str | Path) and Path(one).is_file()]
    flags = {f"--{name.replace('_', '-')}": value for name, value in options.items() if name != "device"}
    given = {name: value for name, value in flags.items() if value is not None and value is not False}
    return {
        "inputs": {_name_from(folder, path): _fingerprint(path) for path in paths},
        "options": json.loads(json.dumps(given | {"tdoanet's version": version("tdoanet")}, default=_plain)),
    }


class Journal:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.position = file, 0  # the number of the next task
        self.count = end = 0
        for _ in self._records():
            self.count, end = self.count + 1, file.tell()
        file.truncate(end)

    @classmethod
    @contextmanager
    def open(cls, output: Path, run: Description, resume: bool) -> Iterator["Journal"]:
        """The journal of ``output``. It is removed when the context ends, unless that is by an error after a task."""
        output = output.resolve() if output.is_symlink() else output
        folder = output.with_name(f"{output.name}.resume")
        header = folder / "run.json"
        with sole_writer(folder):
            if resume and output.exists() and not header.exists():
                raise ValueError(
                    f"There is nothing to resume: the run that wrote {output} finished, or {folder} was removed. "
                    "Leave out --resume to write it again."
                )
            _begin(output, header, run, resume)
            try:
                with (folder / "rows").open("a+b") as file:
                    journal = cls(file)
                    if journal.count and resume:
                        log.info(f"Resuming after {journal.count:,} finished task(s).")
                    yield journal
            except BaseException:
                if (folder / "rows").stat().st_size:
                    log.info(f"To go on with {output}, give the same command with --resume.")
                else:
                    _remove(folder)
                raise
            _remove(folder)

    def replay(self) -> Iterator[pl.DataFrame]:
        for record in self._records():
            self.position += 1
            yield pl.read_ipc(io.BytesIO(record))

    def add(self, rows: pl.DataFrame) -> None:
        """Keep the next task's rows. A run that starts over without ``--resume`` leaves those that are there."""
        self.position += 1
        if self.position > self.count:
            record = zlib.compress(rows.write_ipc(None).getvalue(), 1)
            self.file.write(len(record).to_bytes(LENGTH_BYTES) + record)
            self.file.flush()
            self.count += 1

    def _records(self) -> Iterator[bytes]:
        size = self.file.seek(0, os.SEEK_END)
        self.file.seek(0)
        while 0 < (length := int.from_bytes(self.file.read(LENGTH_BYTES))) <= size - self.file.tell():
            try:
                yield zlib.decompress(self.file.read(length))
            except zlib.error:
                return


def _begin(output: Path, header: Path, run: Description, resume: bool) -> None:
    """Make the folder this run's, or refuse to resume another's."""
    try:
        earlier = json.loads(header.read_text(encoding="utf-8"))
        changes = _changes(earlier, run)
    except FileNotFoundError:
        earlier = changes = None
    except (ValueError, KeyError, TypeError):
        earlier, changes = None, f"{header} is damaged"
    if changes and resume:
        raise ValueError(f"Cannot resume {output}: {changes}. Undo that, or leave out --resume to start again.")
    if changes or not earlier:
        header.with_name("rows").unlink(missing_ok=True)
        with replacing(header) as partial:
            partial.write_text(json.dumps(run | {"output_was_new": not output.exists()}, indent=1), encoding="utf-8")
    elif resume:  # the journal has all the rows of the files that the interrupted run left
        pattern = f"{glob.escape(output.stem)}.partial-??????{glob.escape(output.suffix)}"
        for path in output.parent.glob(pattern):
            if path.stat().st_mtime >= header.stat().st_mtime:
                path.unlink()
        if earlier.get("output_was_new"):
            output.unlink(missing_ok=True)
    else:
        log.warning(f"Starting {output} again. --resume would go on with the run that was interrupted.")


def _remove(folder: Path) -> None:
    with suppress(OSError):  # it stays if the user has put something in it
        for name in ("run.json", "rows"):
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()


def _changes(before: Description, now: Description) -> str:
    changes = []
    for name in sorted(before["options"] | now["options"]):
        old, new = (run["options"].get(name, "not given") for run in (before, now))
        if old != new:
            changes.append(f"{name} was {old} and is now {new}")
    for name in sorted(before["inputs"] | now["inputs"]):
        old, new = (run["inputs"].get(name) for run in (before, now))
        if old != new:
            changes.append(f"{name} {'is new' if old is None else 'is gone' if new is None else 'has changed'}")
    return listed(changes, 4) if changes else ""


def _name_from(folder: Path, path: Path) -> str:
    try:
        return os.path.relpath(path, folder)
    except ValueError:  # on another drive
        return str(path.absolute())


def _fingerprint(path: Path) -> str:
    status = path.stat()
    if status.st_size <= HASHED_BYTES:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return f"{status.st_size} bytes, modified at {status.st_mtime_ns} ns"


def _plain(value: Any) -> object:
    """What JSON can hold of an option: a model is known by its weights."""
    if isinstance(value, torch.nn.Module):
        digest = hashlib.sha256()
        for weights in value.state_dict().values():
            digest.update(weights.cpu().flatten().view(torch.uint8).numpy())
        return f"{type(value).__name__} {digest.hexdigest()[:12]}"
    return value.tolist() if hasattr(value, "tolist") else str(value)
