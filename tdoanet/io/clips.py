"""A folder of clips, in which nothing is replaced that a user put there or changed."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile

from tdoanet.atomic import replacing
from tdoanet.io.names import listed

RECORD = ".tdoanet-clips"  # the SHA-256 of each file that was written here, a line each
WAV_SAMPLES = 10**9  # More 32-bit samples need RF64, the same format with longer sizes.


class ClipFolder:
    """It refuses at once if one of ``names`` is taken by a file that it did not write."""

    def __init__(self, path: Path, names: Iterable[str]) -> None:
        if path.exists() and not path.is_dir():
            raise ValueError(f"{path} is a file. Give the name of a folder for the clips.")
        self.path, record = path, path / RECORD
        self._written = set(record.read_text("ascii", "replace").split()) if record.exists() else set()
        self._require_own(names)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A path to write to, which then takes this name. It is recorded first, so a kill leaves no file disowned."""
        with replacing(self.path / name) as partial:
            yield partial
            self._require_own([name])
            with (self.path / RECORD).open("a") as record:
                print(_digest(partial), file=record)

    def write_sound(self, name: str, pieces: Iterable[np.ndarray], sample_rate: int, samples: int) -> None:
        """As floating point, which keeps a faint sound's digits and clips no loud one."""
        kind = "RF64" if samples > WAV_SAMPLES else "WAV"
        try:
            with (
                self.writing(name) as path,
                soundfile.SoundFile(path, "w", sample_rate, 1, "FLOAT", format=kind) as file,
            ):
                for piece in pieces:
                    file.write(piece)
        except soundfile.LibsndfileError as error:
            raise OSError(f"Cannot write {self.path / name}: {error.error_string} Is the disk full?") from error

    def _require_own(self, names: Iterable[str]) -> None:
        paths = (path for name in names if (path := self.path / name).exists() or path.is_symlink())
        foreign = [one.name for one in paths if one.is_symlink() or one.is_dir() or _digest(one) not in self._written]
        if foreign:
            raise ValueError(
                f"{self.path} holds files that tdoanet did not write, or that were changed since: {listed(foreign)}. "
                "They are never overwritten. Move them, or name another folder."
            )


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
