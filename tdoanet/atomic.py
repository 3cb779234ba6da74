"""Writing a file so that a kill, a full disk or another writer never leaves half of one under its name."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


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
