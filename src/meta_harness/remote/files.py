"""Which of the user's files travel: those that the settings name, and nothing else in the folder."""

import os
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from meta_harness.core.config import CONFIG_NAME
from meta_harness.core.config.outside import outside_paths, place_of
from meta_harness.core.text import some
from meta_harness.erasure import finish, mark_applied
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.evaluation.baseline import snapshot
from meta_harness.evaluation.project import Project
from meta_harness.inputs.app import app_root
from meta_harness.inputs.app_files import is_private
from meta_harness.inputs.corpus.entries import corpus_files
from meta_harness.inputs.merge import merge_lines
from meta_harness.records import is_ignored
from meta_harness.remote.keys import without_keys
from meta_harness.store.files import read_index
from meta_harness.store.layout import Layout
from meta_harness.store.remote import paths
from meta_harness.store.remote.local import Listing, UserFiles


def user_files(layout: Layout) -> UserFiles:
    places, is_new = _Places(layout), not layout.store.exists()
    return UserFiles(
        listing=lambda: _listing(layout),
        is_private=is_private,
        checked=lambda path, file: without_keys(path, file, layout.remote / "outgoing"),
        original=places.original,
        merge_settings=_merge_settings,
        # A new copy holds nothing but what was pushed after each erasure.
        apply_erasures=lambda: mark_applied(layout) if is_new else finish(layout),
    )


class _Places:
    """Between this machine's paths and a manifest's."""

    def __init__(self, layout: Layout) -> None:
        self._layout, written = layout, []
        with suppress(OSError, ValueError):
            written = outside_paths(tomllib.loads((layout.root / CONFIG_NAME).read_text("utf-8-sig")))
        self._own = {
            place: own
            for text in written
            if (place := place_of(text))
            and (own := Path(os.path.normpath(layout.root / os.path.expanduser(text)))).exists()
            and not (layout.outside / place).exists()
        }

    def path_of(self, file: Path) -> str:
        layout, file = self._layout, Path(os.path.normpath(file))
        if file.is_relative_to(layout.outside):
            return paths.OUTSIDE + str(file.relative_to(layout.outside))
        is_inside = file.is_relative_to(layout.root)
        for place, own in self._own.items():
            if file.is_relative_to(own) and (not is_inside or own.is_relative_to(layout.root)):
                return paths.OUTSIDE + os.path.normpath(f"{place}/{file.relative_to(own)}")
        if is_inside:
            return paths.FILES + str(file.relative_to(layout.root))
        # A neighbour, such as an image of a data file or a module of a scorer.
        for place, own in self._own.items():
            if own.is_file() and file.is_relative_to(own.parent):
                return f"{paths.OUTSIDE}{Path(place).parent / file.relative_to(own.parent)}"
        return f"{paths.OUTSIDE}{place_of(os.path.relpath(file, layout.root))}"

    def original(self, path: str) -> Path | None:
        if not path.startswith(paths.OUTSIDE) or paths.place(self._layout, path).exists():
            return None
        wanted = Path(path.removeprefix(paths.OUTSIDE))
        for place, own in self._own.items():
            if wanted.is_relative_to(place):
                return own / wanted.relative_to(place)
        for place, own in self._own.items():
            near = Path(place).parent
            if wanted.is_relative_to(near) and (file := own.parent / wanted.relative_to(near)).is_file():
                return file
        return None


def _listing(layout: Layout) -> Listing:
    """Where the settings or data are broken, results are still pushed, and the remote keeps its files."""
    left: list[Path] = []
    try:
        files, is_whole = _named(Project(layout.root), left), not layout.fetched_app.exists()
    except InputError as error:
        return Listing(is_whole=False, problem=str(error))
    places = _Places(layout)
    found = {places.path_of(file): file for file in files}
    left += [file for path, file in found.items() if not paths.travels(path)]
    names = sorted({os.path.relpath(file, layout.root) for file in left})
    notes = (f"Stayed behind, as secrets, caches or unusable names: {some(names)}.",) * bool(names)
    return Listing({path: file for path, file in found.items() if paths.travels(path)}, is_whole, notes)


def _named(project: Project, left: list[Path]) -> list[Path]:
    root, config, task = project.root, project.config, project.read_task()
    named = [root / CONFIG_NAME, *project.domain.files(), *corpus_files(root, config.corpus)]
    named += [path for each in task.datasets.values() if each.files for path in each.files.paths]
    named += [root / hook.rpartition(":")[0] for hook in config.terminal.hooks]
    harnesses = [root / seed for seed in config.search.seeds if seed not in project.domain.seeds()]
    followed = read_index(project.layout.sources).values()
    harnesses += [root / file for file in followed if not os.path.isabs(file)]
    files = [file for path in named for file in _walk(path, left)]
    for path in harnesses:
        files += [file for file in _walk(path, []) if not any(map(is_ignored, file.relative_to(path).parts))]
    if config.app and not project.layout.fetched_app.exists():
        folder = app_root(config.app, root)
        written = Path(os.path.normpath(root / os.path.expanduser(config.app.root)))
        files += [(written if written.resolve() == folder else folder) / p for p in snapshot(task).tree.files]
    return files


def _walk(path: Path, left: list[Path], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Its files, and the folders that have none. Follows links, as reading does."""
    if is_private(path.name + "/" * path.is_dir()) or (path / "pyvenv.cfg").exists():
        left += [path] * (path.name != "__pycache__")
    elif path.is_file():
        yield path
    elif path.is_dir() and (real := path.resolve()) not in above:
        found = [file for child in sorted(path.iterdir()) for file in _walk(child, left, (*above, real))]
        yield from found or [path]


def _merge_settings(base: bytes, mine: bytes, theirs: bytes) -> bytes | None:
    """None unless different lines were edited, git is installed, and the result is TOML."""
    with suppress(MetaHarnessError, ValueError):
        if merged := merge_lines(base, mine, theirs):
            tomllib.loads(merged.decode("utf-8-sig"))
            return merged
    return None
