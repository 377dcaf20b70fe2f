"""What a Python interpreter is and has installed, on this machine or in a sandbox's image."""

import asyncio
import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from packaging.utils import canonicalize_name

from meta_harness.core.event_loop import run_sync
from meta_harness.errors import InputError
from meta_harness.sandbox import Command, Sandbox

_TIMEOUT_S = 120
_OLDEST = (3, 8)
# It must get as far as naming its version on any Python.
_PROBE = """
import sys
sys.path[:] = [folder for folder in sys.path if folder]
import json, os, platform, sysconfig
paths = sysconfig.get_paths()
folders = [f for f in sys.path if os.path.isdir(f)]
sites = [f for f in folders if os.path.basename(f) in ("site-packages", "dist-packages")]
mapped = {}
for name, module in list(sys.modules.items()):
    if name.startswith("__editable__"):
        mapped.update(getattr(module, "MAPPING", {}))
records = [f + "/" + name for f in sites for name in sorted(os.listdir(f)) if name.endswith("-info")]
scripts = {}
for record in reversed(records):
    if os.path.isfile(record + "/entry_points.txt"):
        with open(record + "/entry_points.txt", "rb") as file:
            scripts[record] = file.read().decode("utf-8", "replace")
print("\\n" + json.dumps({
    "version": list(sys.version_info[:3]),
    "executable": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
    "abi": sysconfig.get_config_var("SOABI"),
    "machine": platform.machine(),
    "libc": platform.libc_ver(),
    "library": paths["stdlib"],
    "programs": paths["scripts"],
    "sites": sites,
    "folders": [f for f in folders if f not in sites and not f.startswith(paths["stdlib"])],
    "modules": mapped,
    "records": [os.path.basename(record) for record in records],
    "entry_points": list(scripts.values()),
    "path": os.environ.get("PATH", os.defpath),
}))
"""


@dataclass(frozen=True)
class Interpreter:
    version: tuple[int, ...]
    executable: str
    """The one behind a virtual environment."""
    abi: str
    machine: str
    libc: list[str]
    library: str
    programs: str
    """The folder of its packages' programs."""
    sites: list[str]
    folders: list[str]
    """Further folders that it imports from, which editable installs add."""
    modules: dict[str, str]
    """Where the other editable installs have each of their modules."""
    records: list[str]
    """The names of its `.dist-info` and `.egg-info` folders."""
    entry_points: list[str]
    path: str

    @property
    def release(self) -> str:
        return ".".join(map(str, self.version))

    @property
    def installed(self) -> dict[str, str]:
        parts = (record.rpartition(".")[0].split("-") for record in reversed(self.records))
        return {canonicalize_name(name): rest[0] if rest else "0" for name, *rest in parts}

    @property
    def markers(self) -> dict[str, str]:
        """Those of a requirement's markers in which a Linux sandbox may differ from this process."""
        versions = {"python_version": self.release.rpartition(".")[0], "python_full_version": self.release}
        return versions | {
            "sys_platform": "linux",
            "platform_system": "Linux",
            "platform_machine": self.machine,
        }

    @property
    def platform(self) -> str:
        """As uv names it."""
        if self.libc[0] != "glibc":
            return f"{self.machine}-unknown-linux-musl"
        minor = int(self.libc[1].split(".")[1])
        return f"{self.machine}-manylinux_2_{min(minor, 40) if minor >= 31 else 28 if minor >= 28 else 17}"

    @property
    def files(self) -> list[Path]:
        """What it needs to start, on this machine."""
        library = Path(self.library)
        return [Path(self.executable), library.parent, library.resolve().parent]


_IN_IMAGES: WeakKeyDictionary[Sandbox, dict[str, Interpreter]] = WeakKeyDictionary()


def find_python(name: str, folder: Path) -> Path | None:
    """A path relative to `folder`, which may be that of an environment, or a name on the `PATH`."""
    path = Path(os.path.abspath(folder / os.path.expanduser(name)))
    found = (
        shutil.which(path) or shutil.which(path / "bin/python") or ("/" not in name and shutil.which(name))
    )
    return Path(found) if found else None


def on_host(python: str | Path) -> Interpreter:
    try:
        done = subprocess.run(
            [python, "-EB", "-c", _PROBE], stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return _parsed(str(python), b"", type(error).__name__.encode())
    return _parsed(str(python), done.stdout, done.stderr)


def in_image(sandbox: Sandbox, python: str) -> Interpreter:
    """Asked once for each sandbox, which keeps to one image."""
    known = _IN_IMAGES.setdefault(sandbox, {})
    if python in known:
        return known[python]
    # The image's own, so that a name which it lacks is no failure to start the container.
    start = "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"
    command = Command((sandbox.python, "-c", start, python, "-B", "-c", _PROBE))
    known[python] = _parsed(f"{python} in the image", *output_of(sandbox, command))
    return known[python]


def output_of(sandbox: Sandbox, command: Command) -> tuple[bytes, bytes]:
    async def run() -> tuple[bytes, bytes]:
        async with sandbox.spawn(command) as process:
            printed, errors = await asyncio.gather(process.stdout.read(), process.stderr.read())
            await process.wait()
            return printed, errors

    return run_sync(run())


def console_scripts(entry_points: str) -> dict[str, tuple[str, str]]:
    """The module and the function of each program that an `entry_points.txt` names."""
    section = re.search(r"(?ms)^\[console_scripts\](.*?)(?=^\[|\Z)", entry_points)
    found = re.findall(r"(?m)^\s*(\w[\w.+-]*)\s*=\s*([\w.]+)\s*:\s*([\w.]+)", section[1] if section else "")
    return {name: (module, function) for name, module, function in found}


def _parsed(name: str, printed: bytes, errors: bytes) -> Interpreter:
    advice = "Set `[app] python` to an interpreter, 3.8 or later, that has the app's dependencies."
    try:
        facts: dict[str, Any] = json.loads(printed.splitlines()[-1])
        facts["version"] = tuple(facts["version"])
        found = Interpreter(**facts)
    except (ValueError, IndexError, TypeError):
        said = errors.decode(errors="replace").strip().rpartition("\n")[2] or "no answer"
        raise InputError(f"{name} does not run as Python ({said}). {advice}") from None
    if found.version < _OLDEST:
        raise InputError(f"{name} is Python {found.release}. {advice}")
    return found
