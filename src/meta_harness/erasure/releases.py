"""The releases' frozen copies. What a release learns from cannot change, so it goes whole or not at all."""

import json
from collections.abc import Collection, Iterator
from hashlib import sha256
from pathlib import Path

from meta_harness.evaluation.joined import read_joined
from meta_harness.proposer.folder.cache import remove
from meta_harness.store.files import read_index, write_text
from meta_harness.store.layout import Layout
from meta_harness.store.releases import LiveState, Release, amend_live


class Releases:
    """`frozen` names copies that go, and `contents` the files whose releases do. The live one never goes."""

    def __init__(
        self, layout: Layout, keys: Collection[str], frozen: Collection[str], contents: Collection[str]
    ) -> None:
        self._layout, self._keys, self._contents = layout, keys, contents
        state = LiveState.read(layout)
        self.live, self._stack = state.live, state.stack
        learned = {folder.name for folder in layout.frozen.glob("*/") if self._learns_from_labels(folder)}
        self.live_has_learned = bool(self.live and self.live.frozen in learned)
        """From a label of the person's."""
        self._folders = {*frozen, *learned} - {self.live and self.live.frozen}
        self._sources = {
            path.stem
            for path in layout.frozen.glob("*.*")
            if contents and path.suffix in (".py", ".json") and self._has_content(path)
        } - {self.live and self.live.release_id}
        self.dropped: list[Release] = [
            each
            for each in state.stack[:-1]
            if each.frozen in self._folders or each.release_id in self._sources
        ]
        """Those that `rollback` will no longer reach."""

    def staying(self) -> Iterator[str]:
        """The texts that name the images and PDFs which releases still need."""
        for frozen in (
            Layout(path) for path in self._layout.frozen.glob("*/") if path.name not in self._folders
        ):
            yield json.dumps(read_index(frozen.frozen_files))
            rows = read_joined(frozen).items()
            yield from (row["input"] for key, row in rows if key not in self._keys or _is_learned(row))

    def forget(self, commits: dict[str, str]) -> None:
        if self.live and (self.dropped or commits):
            amend_live(self._layout, self.dropped, commits)

    def remove(self) -> None:
        """Call it after `forget`."""
        frozen = self._layout.frozen
        for name in self._sources:
            for path in frozen.glob(f"{name}.*"):
                path.unlink()
        for folder in frozen.glob("*/"):
            if folder.name in self._folders and folder.name != "draft":
                # Renamed first, since one that exists is taken to be whole.
                remove(frozen / "draft")
                folder.rename(frozen / "draft")
        remove(frozen / "draft")
        for folder in frozen.glob("*/"):
            self._remove_unlearned(folder)

    def _learns_from_labels(self, folder: Path) -> bool:
        return any(_is_learned(row) for key, row in read_joined(Layout(folder)).items() if key in self._keys)

    def _remove_unlearned(self, folder: Path) -> None:
        joined = read_joined(Layout(folder))
        if gone := [key for key, row in joined.items() if key in self._keys and not _is_learned(row)]:
            write_text(Layout(folder).erased, "{}")
            if any(joined[key]["split"] == "search" for key in gone):
                # A release's terms are listed by position. Without them, `check` uses the cached replies.
                for release in (each for each in self._stack if each.frozen == folder.name):
                    release.terms_path(self._layout).unlink(missing_ok=True)
            write_text(
                Layout(folder).joined, json.dumps({k: row for k, row in joined.items() if k not in gone})
            )

    def _has_content(self, path: Path) -> bool:
        if path.suffix == ".py":
            return sha256(path.read_bytes()).hexdigest() in self._contents
        return any(file[0] in self._contents for file in read_index(path).values())


def _is_learned(row: dict[str, object]) -> bool:
    return row["split"] == "train" and bool(row["targets"])
