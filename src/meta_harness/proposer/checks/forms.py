"""Digests of what files do, for telling whether a proposal repeats an earlier candidate."""

import hashlib
import json
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

from meta_harness.core.resources import resource
from meta_harness.errors import RequestError
from meta_harness.proposer import syntax
from meta_harness.proposer.checks.comments import without_comments
from meta_harness.records import Tree, digest
from meta_harness.store.files import read_index, write_text, writing


class Forms:
    """Parsing every earlier candidate again would slow each check, so `index` keeps what was found.

    An entry's key is the file's content, and the index is void under any other code or Python.
    """

    def __init__(self, index: Path | None = None) -> None:
        self._index = index
        saved = read_index(index) if index else {}
        self._known: dict[str, str | None] = saved["forms"] if saved.get("code") == _code() else {}
        self._saved = len(self._known)

    def same(self, tree: Tree, other: Tree, path: str, *, is_app: bool) -> bool:
        """Apart from comments and layout; in a harness, also from docstrings and its own names."""
        ours = self._of(tree, path, is_app)
        return ours is not None and ours == self._of(other, path, is_app)

    def save(self) -> None:
        if self._index and len(self._known) > self._saved:
            with writing(self._index):
                self._index.parent.mkdir(exist_ok=True)
            write_text(self._index, json.dumps({"code": _code(), "forms": self._known}))
            self._saved = len(self._known)

    def _of(self, tree: Tree, path: str, is_app: bool) -> str | None:
        if (key := digest(path, tree.files[path].sha256, is_app, length=32)) not in self._known:
            self._known[key] = _form(tree, path, is_app)
        return self._known[key]


def _form(tree: Tree, path: str, is_app: bool) -> str | None:
    """None for a harness's module that cannot be parsed."""
    try:
        if is_app:
            form = without_comments(path, tree.read(path))
        else:
            form = syntax.canonical(syntax.module_source(tree, path), screened=True)
    except RequestError:
        return None
    return hashlib.sha256(ascii(form).encode()).hexdigest()[:32]


@cache
def _code() -> str:
    """All that decides a form. The harness API does too, since its names are never renamed."""
    files = [Path(__file__), Path(__file__).with_name("comments.py"), Path(syntax.__file__)]
    files += sorted(resource("harness").glob("*.py"))
    return digest(
        [file.read_text("utf-8") for file in files], sys.version, version("pygments"), version("pyyaml")
    )
