"""The user's harness files, and which of them were edited after they were registered."""

import json
import os
import re
import tokenize
from pathlib import Path

from meta_harness.analysis.connection import Analysis
from meta_harness.errors import InputError
from meta_harness.records import Candidate, Tree
from meta_harness.store.files import read_index, write_text
from meta_harness.store.layout import Layout

MAX_SOURCE_BYTES = 1_000_000
# Safe as a folder name and as a git branch.
_NAME = re.compile(r"\w(?:\w|-|\.(?!\.|lock$|$)){0,79}")


def read_harness(path: Path, origin: str) -> Candidate:
    """Its name is the file's stem, and its hypothesis the first line of the docstring."""
    if not _NAME.fullmatch(path.stem):
        raise InputError(
            f"Rename {path.name}: a candidate's name has up to 80 letters, digits, `_`, `-` or `.`."
        )
    try:
        if path.stat().st_size > MAX_SOURCE_BYTES:
            raise InputError(f"{path} is larger than the {MAX_SOURCE_BYTES:,} bytes that a harness may have.")
        with tokenize.open(path) as file:
            source = file.read()
    except OSError as error:
        raise InputError(f"Cannot read the harness {path}: {error.strerror}.") from None
    except (SyntaxError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not Python source in UTF-8: {error}") from None
    docstring = re.match(r'\s*"""\s*(.*?)(?:"""|\n)', source)
    return Candidate(path.stem, Tree.of(source), hypothesis=docstring[1] if docstring else "", origin=origin)


def follow(layout: Layout, paths: list[Path]) -> None:
    """Notes the file behind each name. One inside the workspace moves with it. Needs the lock."""
    before = read_index(layout.sources)
    files = dict(before)
    for given in paths:
        path = given.parent.resolve() / given.name
        files[path.stem] = str(path.relative_to(layout.root) if path.is_relative_to(layout.root) else path)
    if files != before:
        write_text(layout.sources, json.dumps(files))


def edited(layout: Layout, analysis: Analysis) -> list[Candidate]:
    """The files that differ from the version under their name. A deleted file leaves its version be."""
    paths = {name: layout.root / file for name, file in read_index(layout.sources).items()}
    if not paths:
        return []
    rows = analysis.rows(
        "select candidate, version, origin from versions "
        "where is_current and origin in ('seed', 'user') order by serial"
    )
    found = [
        (read_harness(paths[row["candidate"]], row["origin"]), row["version"])
        for row in rows
        if os.path.isfile(paths.get(row["candidate"], ""))
    ]
    return [candidate for candidate, version in found if candidate.version != version]
