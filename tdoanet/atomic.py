"""Writing files safely: never over an input, and never so that a kill or a full disk leaves half of one.

A command names its outputs with `guarding`, and every reader names its file to `reading`. So no command has to know
which files its arguments lead to, such as the tables in a folder or the checkpoint behind a model's name.
"""

import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from stat import S_ISREG
from typing import TextIO

_outputs: ContextVar[tuple[Path | TextIO, ...]] = ContextVar("outputs", default=())


@contextmanager
def guarding(*outputs: Path | None) -> Iterator[None]:
    """Within it, these files and the one that takes standard output are refused as inputs."""
    paths = [path for path in outputs if path is not None]
    for path in paths:
        if Path(os.path.realpath(path)).is_dir():
            raise ValueError(f"{path} is a folder. Give the name of a file to write.")
        if path.suffix.lower() == ".ckpt" and path.exists():
            raise ValueError(f"{path} is a checkpoint, and is never overwritten. Write to another file.")
    for index, path in enumerate(paths):
        if path.resolve() in map(Path.resolve, paths[:index]):
            raise ValueError(f"{path} is given for both of two outputs. Give each a file of its own.")
    token = _outputs.set((*_outputs.get(), *paths, sys.stdout))
    try:
        yield
    finally:
        _outputs.reset(token)


def reading(path: Path) -> Path:
    """``path``, unless the running command would write over it. "-" is standard input."""
    identity = _identity(sys.stdin if str(path) == "-" else path)
    for output in _outputs.get() if identity else ():
        if _identity(output) != identity:
            continue
        if isinstance(output, Path):
            raise ValueError(f"{output} is one of the inputs, and is never overwritten. Write to another file.")
        raise ValueError("Standard output goes to one of the inputs, which is never written to. Use -o FILE.")
    return path


def _identity(file: Path | TextIO) -> tuple[int, int] | None:
    """What all names of a regular file share: links, other cases, and paths through folders that do not exist yet."""
    try:
        facts = Path(os.path.realpath(file)).stat() if isinstance(file, Path) else os.fstat(file.fileno())
    except (OSError, ValueError, AttributeError):  # no such file, or a stream that is none
        return None
    return (facts.st_dev, facts.st_ino) if S_ISREG(facts.st_mode) else None


@contextmanager
def replacing(path: Path, *, unfinished: Callable[[Path], object] | None = None) -> Iterator[Path]:
    """A path to write to, whose file takes the place of ``path`` in one step once it is complete and on the disk.

    It lies in the same folder and has the same suffix, by which libraries pick a format. If the writing fails, it is
    deleted, or else handed to ``unfinished``.
    """
    if path.exists() and not path.is_file():  # a pipe or a device
        yield path
        return
    path = path.resolve() if path.is_symlink() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    hidden = "" if unfinished else "."
    partial = path.with_name(f"{hidden}{path.stem}.partial-{secrets.token_hex(3)}{path.suffix}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        if path.exists():
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    except BaseException:
        if unfinished and partial.exists() and partial.stat().st_size:
            unfinished(partial)
        else:
            partial.unlink(missing_ok=True)
        raise
