"""Which release is live. One small file says so, and replacing it is the switch."""

import json
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.records import Candidate, File, Tree
from meta_harness.store.blobs import Blobs
from meta_harness.store.files import write_text
from meta_harness.store.generations import Generations
from meta_harness.store.layout import Layout


@dataclass(frozen=True)
class Release:
    """A candidate, with the data and settings that it was tested under."""

    release_id: str
    candidate: str
    version: str
    frozen: str
    """Names the copy of those data and settings."""
    setups: dict[str, str]
    metric: str
    score: float
    """On the search split."""
    calls_model: bool = False

    @property
    def served_split(self) -> str:
        """In `verdicts`, marks a comparison on the test split with this release as it is served."""
        return f"release:{self.release_id}"

    def workspace_path(self, layout: Layout) -> Path:
        return layout.frozen / self.frozen

    def source_path(self, layout: Layout) -> Path:
        """Holds a lone harness.py."""
        return layout.frozen / f"{self.release_id}.py"

    def manifest_path(self, layout: Layout) -> Path:
        """Lists the files of any other tree, whose contents are blobs."""
        return layout.frozen / f"{self.release_id}.json"

    def terms_path(self, layout: Layout) -> Path:
        """What each search sample added to `score`."""
        return layout.frozen / f"{self.release_id}.npz"

    def is_stored(self, layout: Layout) -> bool:
        files = self.source_path(layout), self.manifest_path(layout)
        return self.workspace_path(layout).exists() and any(path.exists() for path in files)

    def save_tree(self, layout: Layout, tree: Tree) -> None:
        """The tree must be a stored one."""
        if tree.is_lone_harness:
            write_text(self.source_path(layout), tree.source)
        else:
            write_text(self.manifest_path(layout), json.dumps(tree.files))

    def harness(self, layout: Layout) -> Candidate:
        """Reads no table, so that a server needs no database."""
        path, tree = self.manifest_path(layout), None
        with suppress(ValueError, TypeError, AttributeError):
            if path.exists():
                files = {name: File(*file) for name, file in json.loads(path.read_bytes()).items()}
                tree = Tree(files, Blobs(layout).get)
            else:
                path = self.source_path(layout)
                tree = Tree.of(path.read_bytes().decode())
        if tree is None or tree.version != self.version:
            raise InputError(f"{path} was changed after its release. Restore it from {layout.history}.")
        return Candidate(self.candidate, tree)


@dataclass(frozen=True)
class LiveState:
    """The releases that `rollback` goes through, the live one last; and the latest row of `releases`."""

    stack: tuple[Release, ...] = ()
    event: dict[str, Any] | None = None

    @classmethod
    def read(cls, layout: Layout) -> Self:
        """From the history if the file is damaged or lost. The next switch writes it again."""
        try:
            saved = json.loads(layout.live.read_bytes())
            return cls(tuple(Release(**each) for each in saved["stack"]), saved["event"])
        except FileNotFoundError:
            if not Generations(layout.store).has_rows("releases"):
                return cls()
        except (ValueError, KeyError, TypeError):
            pass
        return cls._replay(layout)

    @classmethod
    def _replay(cls, layout: Layout) -> Self:
        from meta_harness.store.history import release_events

        events = release_events(layout.history)
        if not events and layout.live.exists():
            raise InputError(
                f"{layout.live} is damaged, and no release is on record. Delete it, and promote again."
            )
        stack: list[Release] = []
        for event in events:
            if event["action"] == "promote":
                stack.append(Release(**{field.name: event[field.name] for field in fields(Release)}))
            else:
                stack.pop()
                # An erasure may have taken releases from under the live one.
                while stack and stack[-1].release_id != event["release_id"]:
                    stack.pop()
        stack[:-1] = [each for each in stack[:-1] if each.is_stored(layout)]
        return cls(tuple(stack), events[-1] if events else None)

    @property
    def live(self) -> Release | None:
        return self.stack[-1] if self.stack else None


def live_release(layout: Layout) -> Release | None:
    return LiveState.read(layout).live


def promote_to(layout: Layout, release: Release, replaced: Release | None, **details: Any) -> None:
    """Makes the release live, provided that `replaced` still is."""
    with _switching(layout):
        state = LiveState.read(layout)
        if state.live != replaced:
            raise MetaHarnessError("The live release changed meanwhile. Look at `status`, and promote again.")
        _switch(layout, state, (*state.stack, release), {"action": "promote", **details})


def step_back(layout: Layout) -> Release:
    with _switching(layout):
        state = LiveState.read(layout)
        if state.live is None:
            raise InputError("Nothing is live, so there is nothing to roll back.")
        if len(state.stack) == 1:
            raise InputError(
                f"`{state.live.candidate}` has no earlier release to go back to. "
                "Promote another candidate, or stop `serve`."
            )
        _switch(layout, state, state.stack[:-1], {"action": "rollback", "forced": False})
        return state.stack[-2]


def amend_live(layout: Layout, dropped: Collection[Release], commits: Mapping[str, str]) -> None:
    """Takes earlier releases out of the reach of `rollback`, and follows a history that was written again."""
    with _switching(layout):
        state = LiveState.read(layout)
        if state.live in dropped:
            raise MetaHarnessError("The live release changed meanwhile. Run the command again.")
        event = state.event and state.event | {"commit": commits.get(old := state.event["commit"], old)}
        _save(layout, [each for each in state.stack if each not in dropped], event)


def _save(layout: Layout, stack: Iterable[Release], event: dict[str, Any] | None) -> None:
    write_text(layout.live, json.dumps({"stack": [asdict(each) for each in stack], "event": event}))


def _switching(layout: Layout) -> AbstractContextManager[object]:
    """Not the writer's lock, which a search holds for hours."""
    from filelock import FileLock

    layout.ensure()
    return FileLock(layout.live_lock)


def _switch(layout: Layout, state: LiveState, stack: tuple[Release, ...], details: dict[str, Any]) -> None:
    from meta_harness.store.history import LIVE_BRANCH, Base, commit_files
    from meta_harness.store.tables import Store, microseconds

    release, last, store = stack[-1], state.event, Store(layout.store)
    previous = state.live.candidate if state.live else None
    verb = "Promote" if details["action"] == "promote" else "Roll back to"
    trailers = {"Release": release.release_id, "Replaces": previous, "Verdict": details.get("verdict")}
    trailers["Forced"] = "yes" if details["forced"] else None
    tree = release.harness(layout).tree
    if not tree.is_lone_harness:
        # In a folder, since the candidate may have a release.json of its own.
        tree = Tree({f"files/{path}": file for path, file in tree.files.items()}, tree.load)
    files = tree.changed({"release.json": f"{json.dumps(asdict(release), indent=2)}\n".encode()})
    paragraphs, base = [f"{verb} {release.candidate}"], Base(last["commit"]) if last else None
    event = {
        **asdict(release),
        **details,
        "serial": last["serial"] + 1 if last else 1,
        "at": microseconds(time.time()),
        "previous": previous,
        "commit": commit_files(layout.history, LIVE_BRANCH, files, paragraphs, trailers, base),
    }
    store.create()
    if last:
        # A crash may have come between the last switch and its row. The table takes each name once.
        store.append("releases", [last], name=f"{last['serial']:06}")
    _save(layout, stack, event)
    store.append("releases", [event], name=f"{event['serial']:06}")
