"""Runs the commands of docs/tutorial.md, with the real local models."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SEPARATOR = "-- next command --"


def shape(text):
    """Without what may differ between machines: numbers, sample ids and the widths of columns."""
    text = re.sub(r"\b[0-9a-f]{12}\b|\b\d+([.,]\d+)*", "N", text)
    lines = (" ".join(re.sub("─+", "─", line).split()) for line in text.splitlines())
    return "\n".join(filter(None, lines))


def test_each_command_prints_what_the_tutorial_shows(tmp_path, embedder):
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    session = "".join(re.findall(r"^```console\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    exchanges = [part.split("\n", 1) for part in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]]
    (tmp_path / "data").symlink_to(ROOT / "data")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PREFECT_HOME": str(tmp_path / "prefect"),
        # The tutorial promises to work without Docker.
        "DOCKER_HOST": f"unix://{tmp_path}/absent.sock",
    }
    script = f"\necho '{SEPARATOR}'\n".join(command for command, _ in exchanges)
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "better" in done.stdout
    for (command, shown), printed in zip(exchanges, done.stdout.split(SEPARATOR), strict=True):
        pattern = r"\s*.*".join(re.escape(part.strip()) for part in shape(shown).split("…"))
        assert re.fullmatch(pattern, shape(printed), re.DOTALL), f"`{command}` printed:\n{printed}"
