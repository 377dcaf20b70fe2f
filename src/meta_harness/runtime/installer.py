"""Runs uv, with the indexes that the user's pip has."""

import configparser
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w
from platformdirs import user_config_path
from uv import find_uv_bin

from meta_harness.errors import InputError

_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@|(?<=\w)\?[^\s`)]+")


def install_alone(requirement: str, target: Path, options: Sequence[str] = ()) -> None:
    """One package's files, without its dependencies. `options` are uv's. Raises InputError."""
    with tempfile.TemporaryDirectory(prefix="meta-harness-") as name:
        install = ["pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
        said = uv_failure([*install, "--target", str(target), *options, requirement], Path(name))
    if said:
        raise InputError(f"{requirement} could not be downloaded:\n{said}\nMend that, and run again.")


def uv_failure(arguments: Sequence[str], folder: Path) -> str | None:
    """Runs uv in a scratch folder. If it fails, returns the end of what it said, without credentials."""
    done = run_uv(arguments, folder, _pip_settings(folder))
    said = _CREDENTIALS.sub("", done.stderr).replace(f"{folder}/", "").strip()[-3000:]
    return (said or f"uv ended with status {done.returncode}.") if done.returncode else None


def run_uv(
    arguments: Sequence[str], folder: Path, variables: Mapping[str, str]
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [find_uv_bin(), "--color=never", "--no-progress", "--no-python-downloads", *arguments],
        cwd=folder,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )


def _pip_settings(folder: Path) -> dict[str, str]:
    """Gives uv the indexes that pip uses, as its system-wide settings. Any others of its own come first."""
    if Path("/etc/uv/uv.toml").exists():
        return {}
    parser = configparser.RawConfigParser(strict=False)
    files = [Path("/etc/xdg/pip/pip.conf"), Path("/etc/pip.conf"), Path.home() / ".pip/pip.conf"]
    files += [Path.home() / ".config/pip/pip.conf", user_config_path("pip") / "pip.conf"]
    with suppress(configparser.Error):
        if (named := os.environ.get("PIP_CONFIG_FILE", "")) != os.devnull:
            parser.read([*map(str, files), named])
    settings: dict[str, Any] = {}
    for key in ("index-url", "extra-index-url", "find-links"):
        text = parser.get("install", key, fallback=parser.get("global", key, fallback=""))
        places = os.environ.get(f"PIP_{key.upper().replace('-', '_')}", text).split()
        # pip passes over a folder that is missing, and uv does not.
        if found := [
            at for at in places if at.startswith("http") or os.path.exists(at.removeprefix("file://"))
        ]:
            settings[key] = found[0] if key == "index-url" else found
    if "extra-index-url" in settings:
        # pip looks for a version on every index. Where uv has a private one, any other could then stand in.
        user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "uv/uv.toml")
        own = (folder / "uv.toml", folder / "pyproject.toml", user)
        is_named = any(
            re.search(r"(?m)^[\[\w.-]*index(\]|(-url)? *=)", path.read_text("utf-8"))
            for path in own
            if path.exists()
        )
        if is_named or any(name.startswith("UV_") and "INDEX" in name for name in os.environ):
            del settings["extra-index-url"]
        else:
            settings["index-strategy"] = "unsafe-first-match"
    (folder / ".settings/uv").mkdir(parents=True, exist_ok=True)
    (folder / ".settings/uv/uv.toml").write_text(tomli_w.dumps(settings), encoding="utf-8")
    return {"XDG_CONFIG_DIRS": f"{os.environ.get('XDG_CONFIG_DIRS') or '/etc/xdg'}:{folder}/.settings"}
