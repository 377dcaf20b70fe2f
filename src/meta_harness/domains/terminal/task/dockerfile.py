"""The images that a Dockerfile builds on."""

import re
from collections.abc import Mapping
from pathlib import Path
from string import Template

_ARG = re.compile(r"""^[ \t]*ARG[ \t]+(\w+)=["']?([^"'\s]*)""", re.IGNORECASE | re.MULTILINE)
_FROM = re.compile(
    r"^[ \t]*FROM[ \t]+(?:--\S+[ \t]+)*(\S+)(?:[ \t]+AS[ \t]+(\S+))?[ \t]*$", re.IGNORECASE | re.MULTILINE
)


def base_images(folder: Path, arguments: Mapping[str, str]) -> list[str]:
    """Without the file's own stages. Empty if there is no Dockerfile."""
    path = folder / "Dockerfile"
    text = path.read_text(errors="replace").replace("\\\n", " ") if path.is_file() else ""
    values = dict(reversed(_ARG.findall(text))) | dict(arguments)
    found = _FROM.findall(text)
    stages = {"scratch", *(stage.lower() for _, stage in found)}
    return sorted({Template(name).safe_substitute(values) for name, _ in found} - stages)
