"""Reads what a proposer left in `proposals/`, trusting none of it."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, Field, ValidationError

from meta_harness.errors import RequestError
from meta_harness.proposer.syntax import MAX_SOURCE_BYTES
from meta_harness.proposer.tools import files
from meta_harness.records import digest

PROPOSALS = PurePosixPath("proposals")
MAX_DRAFTS = 200
_FILES = ("harness.py", "proposal.json")
_MAX_SHOWN_BYTES = 4_000_000
_MAX_NAME_CHARS = 56
_MAX_HYPOTHESIS_CHARS = 4_000


class _Proposal(BaseModel):
    parent: str | None = None
    hypothesis: str | None = None
    predicate: str | None = Field(default=None, max_length=2_000)


@dataclass(frozen=True)
class Draft:
    """One entry of `proposals/`."""

    name: str
    source: str = ""
    parent: str | None = None
    hypothesis: str = ""
    predicate: str | None = None
    described: bool = False
    """Whether it has a readable proposal.json."""
    problem: str | None = None
    """Why it cannot be taken."""
    parent_version: str | None = None
    """Of the parent's source as the view showed it. Its file may be edited before the draft is stored."""


def safe_name(name: str) -> str:
    """The nearest name that serves as a folder and as a git branch."""
    plain = re.sub(r"[^A-Za-z0-9_.-]+|\.{2,}|\.(?=lock)", "_", name)[:_MAX_NAME_CHARS]
    return plain.lstrip("_.-").rstrip(".") or "proposal"


def read_drafts(view: Path) -> list[Draft]:
    """The drafts in order of name. Hidden entries, and loose files other than Python, are not drafts."""
    try:
        entries = files.list_folder(view, PROPOSALS)
    except OSError:
        return []
    wanted = [entry for entry in entries if not entry.startswith((".", "__pycache__"))]
    names = [entry.rstrip("/") for entry in wanted if entry.endswith(("/", ".py")) or "." not in entry]
    return [_read_draft(view, name) for name in sorted(names)[:MAX_DRAFTS]]


def _read_draft(view: Path, name: str) -> Draft:
    source = ""
    try:
        source = _read_text(view, PROPOSALS / name / "harness.py") or ""
        if not source.strip():
            raise RequestError("harness.py is missing or empty. Write proposals/NAME/harness.py.")
        if (text := _read_text(view, PROPOSALS / name / "proposal.json")) is None:
            return Draft(name, source, problem=_extra_files(view, name))
        proposal = _Proposal.model_validate_json(text)
    except RequestError as error:
        return Draft(name, source, problem=str(error).encode(errors="replace").decode())
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"proposal.json is wrong: {' '.join([*map(str, first['loc']), first['msg']])}."
        return Draft(name, source, problem=f'{problem} Write {{"parent": "NAME", "hypothesis": "…"}}.')
    hypothesis = (proposal.hypothesis or "").strip()[:_MAX_HYPOTHESIS_CHARS]
    predicate = (proposal.predicate or "").strip() or None
    parent = proposal.parent or None
    return Draft(
        name,
        source,
        parent,
        hypothesis,
        predicate,
        True,
        _extra_files(view, name),
        _shown_version(view, parent),
    )


def _extra_files(view: Path, name: str) -> str | None:
    """Hidden entries and Python's cache are left by tools, and are no part of a proposal."""
    entries = files.list_folder(view, PROPOSALS / name)
    extra = [entry for entry in entries if entry not in _FILES and not entry.startswith((".", "__pycache__"))]
    if not extra:
        return None
    listed = ", ".join(ascii(entry[:60]) for entry in extra[:5]) + ", …" * (len(extra) > 5)
    return (
        f"A proposal is only harness.py and proposal.json, and this one also has {listed}. "
        "Move what the harness needs into harness.py, and delete the rest."
    )


def _shown_version(view: Path, parent: str | None) -> str | None:
    if not parent:
        return None
    try:
        path = files.inside(view, f"candidates/{parent}/harness.py")
        return digest(files.read_file(view, path, _MAX_SHOWN_BYTES).decode())
    except (OSError, RequestError, UnicodeError):
        return None


def _read_text(view: Path, path: PurePosixPath) -> str | None:
    try:
        data = files.read_file(view, path, MAX_SOURCE_BYTES + 1)
        if len(data) > MAX_SOURCE_BYTES:
            raise RequestError(f"{path.name} is over {MAX_SOURCE_BYTES:,} bytes. Shorten it.")
        return data.decode("utf-8-sig")
    except FileNotFoundError:
        return None
    except UnicodeDecodeError:
        raise RequestError(f"{path.name} is not UTF-8 text. Write it again.") from None
    except OSError:
        raise RequestError(
            f"{path.name} cannot be read. It must be a plain file, not a link, in a folder proposals/NAME/."
        ) from None
