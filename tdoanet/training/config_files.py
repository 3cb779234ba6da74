"""Finding a config, and reading it as editors really save it."""

from pathlib import Path
from typing import Any

import yaml

from tdoanet.io.delimited import decode
from tdoanet.networks.checkpoint import shipped_folder

MAX_CONFIG_BYTES = 10**6


def find_config(config: str) -> Path:
    """A config by its path or, so that an installed copy has them too, a shipped one as NAME or configs/NAME.yaml."""
    path = Path(config).expanduser()
    shipped = {file.stem: file for file in sorted(shipped_folder("configs").glob("*.yaml"))}
    if path.is_file():
        return path
    if path.parent.as_posix() in (".", "configs") and path.name.removesuffix(".yaml") in shipped:
        return shipped[path.name.removesuffix(".yaml")]
    raise ValueError(f"There is no config at {path}. Give a YAML file or a shipped config: {', '.join(shipped)}.")


def read_config(path: Path) -> str:
    """The text of a file that holds one YAML mapping, in which no key stands twice."""
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"{path} is over {MAX_CONFIG_BYTES:,} bytes, too large for a config. Give a YAML file.")
    text = decode(path.read_bytes()).replace("\xa0", " ")  # what is pasted from web pages has no-break spaces
    try:
        settings = yaml.load(text, _StrictLoader)
    except yaml.YAMLError as error:
        problem = str(error).replace('in "<unicode string>",', "at")
        advice = "\nYAML takes spaces, not tabs." if "\t" in text else ""
        raise ValueError(f"{path} is not valid YAML: {problem}{advice}") from error
    if not (isinstance(settings, dict) and settings):
        raise ValueError(f"{path} holds no settings. Write each as `name: value`, with a space after the colon.")
    return text


class _StrictLoader(yaml.SafeLoader):
    """Refuses two slips that YAML hides: a second equal key drops the first, and a forgotten value is null."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, value in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value!r} stands twice; join the two", key.start_mark)
            if value.value == "":
                raise yaml.MarkedYAMLError(
                    None, None, f"{key.value!r} has no value; give one or delete it", key.start_mark
                )
            seen.add(str(key.value))
        return node
