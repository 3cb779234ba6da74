import csv
import io
from typing import NamedTuple

import pytest

from tdoanet.cli.main import main


class Run(NamedTuple):
    status: int
    output: str
    messages: str

    @property
    def rows(self):
        assert self.status == 0, self.messages
        return list(csv.DictReader(io.StringIO(self.output)))

    @property
    def error(self):
        """The one message of a run that was refused."""
        assert (self.status, self.output, self.messages.count("error: ")) == (2, "", 1), self.messages
        return self.messages[self.messages.index("error: ") :]


@pytest.fixture
def tdoanet(tmp_path, monkeypatch, capfd):
    """Run the command in an empty folder. Strings are split at spaces; paths are not."""
    monkeypatch.chdir(tmp_path)

    def run(*parts):
        argv = [word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])]
        try:
            status = main(argv)
        except SystemExit as stop:
            status = stop.code
        return Run(status, *capfd.readouterr())

    return run
