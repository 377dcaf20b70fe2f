"""Reads the files of a task's folder."""

import hashlib
import os
import re
import tomllib
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path

from pydantic import ValidationError

from meta_harness.domains.terminal.task.tables import TaskTable
from meta_harness.errors import InputError

MAX_TEXT_BYTES = 2**20
_CANARY = re.compile(r"(?=.*canary)(<!--.*-->|#.*)", re.IGNORECASE)
_LITTER = {".DS_Store", "__pycache__"}


def read_config(file: Path) -> TaskTable:
    """Parses and validates `task.toml`."""
    try:
        return TaskTable.model_validate(tomllib.loads(_read_text(file)))
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, problem['loc']))}: {problem['msg'].removeprefix('Value error, ')}"
            for problem in error.errors()
        )
        raise InputError(f"{file}: {'; '.join(problems)}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid TOML: {error}.") from None


def read_instruction(file: Path) -> str:
    """The text, less the leading canary comments that mark benchmark data."""
    lines = dropwhile(lambda line: _CANARY.fullmatch(line.strip()), _read_text(file).split("\n"))
    instruction = "\n".join(dropwhile(lambda line: not line.strip(), lines))
    if not instruction:
        raise InputError(f"{file} is empty. Write there what the agent should do.")
    return instruction


def _read_text(file: Path) -> str:
    if not file.is_file():
        raise InputError(
            f"{file} is missing. A task holds task.toml, instruction.md, environment/ and tests/test.sh."
        )
    if file.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{file} is larger than 1 MiB. Move data into environment/.")
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def folder_digest(folder: Path) -> str:
    """SHA-256 over names, contents, executable bits and link targets, wherever the folder lies."""
    digest = hashlib.sha256()
    for path in _entries(folder):
        if path.is_symlink():
            content = b"link " + os.fsencode(path.readlink())
        elif path.is_file():
            with path.open("rb") as stream:
                kind = b"program " if path.stat().st_mode & 0o100 else b"file "
                content = kind + hashlib.file_digest(stream, "sha256").hexdigest().encode()
        else:
            content = b"folder"
        digest.update(os.fsencode(path.relative_to(folder)) + b"\0" + content + b"\0")
    return digest.hexdigest()


def refuse_escaping_links(folder: Path) -> None:
    """A link could carry a host file into a prompt or a container.

    Links are followed, as copying the tests does. Those in the build context stay links, and need no check.
    """

    def check(path: Path, above: tuple[Path, ...]) -> None:
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(folder):
            raise InputError(f"{path} is a link that leaves the task's folder. Replace it with a copy.")
        if real in above:
            raise InputError(f"{path} is a link to a folder that holds it. Remove it.")
        if path == folder / "environment":
            check(path / "Dockerfile", above)
        elif path.is_dir() and path != folder / ".git":
            for child in path.iterdir():
                check(child, (*above, real))

    check(folder, ())


def _entries(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        if parts[0] != ".git" and _LITTER.isdisjoint(parts):
            yield path
