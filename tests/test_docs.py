"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tdoanet.cli.main import main

ROOT = Path(__file__).parents[1]
every_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)


@every_page
def test_examples_run(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    # Only commands on simulated folders run: the others need a user's own files.
    commands = re.findall(r"^tdoanet (\w+ (?:scene|free|walk|season|calls)\b.*)", text, re.MULTILINE)
    if not blocks + commands:
        pytest.skip("no examples on this page")
    monkeypatch.chdir(tmp_path)
    for command in commands:
        assert not main(command.split())
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": "example"})


@every_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
