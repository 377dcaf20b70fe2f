"""Push and pull. A push is a pull, followed by sending what the remote still lacks."""

import random
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from meta_harness.core.observer import Observer
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.store import history
from meta_harness.store.damage import is_readable
from meta_harness.store.files import atomic, writing
from meta_harness.store.generations import MERGED, Generations, link
from meta_harness.store.layout import LOCK_WAIT_S, BusyError, Layout, writer_lock
from meta_harness.store.ledger import Ledger
from meta_harness.store.remote import paths, rows
from meta_harness.store.remote.bucket import Bucket, RemoteUnavailableError, require_conditional_writes
from meta_harness.store.remote.local import Hasher, UserFiles, scan_store
from meta_harness.store.remote.manifest import (
    HEAD,
    REMEMBERED_PUSHES,
    Content,
    Head,
    Index,
    MovedError,
    damaged,
    read_head,
    read_index,
    serial_of,
)
from meta_harness.store.remote.merge import SETTINGS, Merge, Sides, conflict_copy, settings_base
from meta_harness.store.remote.paths import Part
from meta_harness.store.remote.renumber import read_marks
from meta_harness.store.remote.replies import SharedReplies, open_replies
from meta_harness.store.remote.state import Base, State, finish_pull, incoming, sync_lock
from meta_harness.store.remote.transfer import Source, Upload, collect_garbage, download, sha256_of
from meta_harness.store.tables import Store

_ATTEMPTS = 10
# How many other pushes may land before the objects of a retried one count as garbage.
_PUSHES_OUTLASTED = 30
_SYNC_WAIT_S = 600
# These tables drop a repeated write by its file's name, so the remote remembers the names that were merged.
_NAMED_FILES = ("iterations", "merges", "releases", "scopes", "verdict_costs")
_CHOSEN_NAME = re.compile(r"[0-9a-f]+(-conflict)?\.parquet")
_USER_FILES = (paths.FILES, paths.OUTSIDE)
# Left out of the number of files that the user is told of.
_BOOKKEEPING = (paths.ROWS, paths.GONE, paths.FOLDERS)
# Nothing deletes these, so one that is missing was lost.
_NEVER_DELETED = (paths.LIVE, "store/seen.json", "store/joined.json", "store/sources.json")


@dataclass(frozen=True)
class Synced:
    """What a push or pull moved."""

    url: str
    files: int
    """Files added, changed or removed. A batch of cached replies counts as one."""
    bytes: int
    notes: tuple[str, ...]
    """What a merge changed, and what stayed behind."""
    conflicts: tuple[str, ...]
    """Files that were edited on both sides. The remote's versions are in `store/conflicts/`."""


@contextmanager
def open_sync(
    layout: Layout, bucket: Bucket, part: Part, user: UserFiles, observer: Observer, *, join: bool = False
) -> Iterator["Sync"]:
    """With `join`, a workspace that has results of its own may merge with a remote that it has never met."""
    layout.ensure()
    store = Store(layout.store)
    with ExitStack() as stack, writing(layout.remote):
        (layout.remote / "rows").mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(sync_lock(layout, _SYNC_WAIT_S))
        except Timeout:
            raise BusyError(f"Another push or pull of {layout.root} is under way. Wait for it.") from None
        finish_pull(layout)
        store.create()
        ledger = stack.enter_context(Ledger(layout.ledger))
        ledger.copy_charges(store)
        replies = stack.enter_context(open_replies(ledger))
        stack.callback(shutil.rmtree, layout.remote / "outgoing", ignore_errors=True)
        yield Sync(layout, bucket, part, user, observer, replies, join=join)


class Sync:
    """One push or pull. Both sides are compared with `State.base`, which is what they last had in common."""

    def __init__(
        self,
        layout: Layout,
        bucket: Bucket,
        part: Part,
        user: UserFiles,
        observer: Observer,
        replies: SharedReplies,
        *,
        join: bool,
    ) -> None:
        self._layout, self._bucket, self._part, self._user = layout, bucket, part, user
        self._observer, self._replies, self._join = observer, replies, join
        self._generations, self._hasher = Generations(layout.store), Hasher(layout)
        self._state = State.read(layout)
        self._indexes: dict[str, Index] = {}
        self._notes: list[str] = []
        self._files = self._bytes = 0
        self._valid_to, self._token = 0, ""

    def pull(self) -> Synced:
        def attempt(head: Head | None, _version: str) -> None:
            if head is None:
                raise nothing_pushed(self._bucket.url)
            self._catch_up(head)
            self._user.apply_erasures()

        return self._until_done(attempt, is_push=False)

    def push(self) -> Synced:
        def attempt(head: Head | None, version: str) -> None:
            if head:
                self._catch_up(head)
            self._user.apply_erasures()
            self._files = self._bytes = 0
            self._send(head, version)

        return self._until_done(attempt, is_push=True)

    def _until_done(self, attempt: Callable[[Head | None, str], None], *, is_push: bool) -> Synced:
        missing = None
        for number in range(_ATTEMPTS):
            head, version = read_head(self._bucket)
            if missing and missing[0] == version:
                raise damaged(self._bucket, missing[1])
            try:
                with self._generations.rewriting():
                    self._update_base(head, is_push=is_push)
                    attempt(head, version)
            except MovedError as error:
                missing = (version, str(error)) if serial_of(str(error)) else None
                time.sleep(random.uniform(0, 0.05 * 2 ** min(number, 6)))
                continue
            self._hasher.save()
            self._tidy()
            conflicts = tuple(
                sorted(str(f.relative_to(self._layout.conflicts)) for f in _files_in(self._layout.conflicts))
            )
            notes = tuple(dict.fromkeys(self._notes))
            return Synced(self._bucket.url, self._files, self._bytes, notes, conflicts)
        raise RemoteUnavailableError(
            f"{self._bucket.url} or the workspace changed during each of {_ATTEMPTS} tries. Try again."
        )

    def _update_base(self, head: Head | None, *, is_push: bool) -> None:
        """Brings `State.base` up to date: a killed push may have landed, or the remote may have lost some."""
        state, url = self._state, self._bucket.url
        before = state.model_copy()
        if head and head.workspace != state.workspace and not self._may_adopt(head, is_push=is_push):
            raise InputError(
                f"{url} belongs to another workspace, or this one has forgotten it. Give this one a prefix "
                "of its own, or pull into an empty folder. If both are for the same task, `pull --join` "
                "merges them."
            )
        if state.sending and head and head.follows(state.sending.serial, state.sending.push):
            self._landed(state.sending)
        state.sending = None
        is_known = head and head.workspace == state.workspace
        if not (head and is_known) or head.follows(state.base.serial, state.base.push) is False:
            if state.base.serial and head and is_known:
                self._notes.append(f"{url} has lost pushes that this copy had. The next push restores them.")
            if state.base.serial or not is_known:
                self._replies.forget_remote()
            state.base = Base()
        if head:
            state.workspace, state.url = head.workspace, url
        if state != before:
            state.save(self._layout)

    def _may_adopt(self, head: Head, *, is_push: bool) -> bool:
        """Whether to take up an unknown remote: if it is only a cache, or on a first pull with no results."""
        if self._join or not (head.marks.get("candidates") or SETTINGS in self._index(head).files):
            return True
        if self._state.base.serial:
            return False
        has_results = self._generations.has_rows("candidates")
        return self._part is Part.CACHE or not (is_push or has_results)

    def _landed(self, base: Base) -> None:
        self._replies.landed({_name(path) for path in base.files if path.startswith(paths.REPLIES)})
        self._state.base, self._state.sending, self._state.untidy = base, None, True

    def _catch_up(self, head: Head) -> None:
        """Downloads what is new, and merges it. Takes the writer's lock, and may do without it."""
        base, part = self._state.base, self._part
        is_current = base.push == head.pushes[-1] and base.part in (part, Part.ALL)
        known = {_name(path) for path in base.files if path.startswith(paths.REPLIES)}
        lost = self._sides({}).lost
        if is_current and not lost and known == self._replies.batches():
            return
        index = self._index(head)
        remote = {path: content for path, content in index.contents().items() if part.has(path)}
        self._download(index, self._sides(remote))
        self._take_replies(remote)
        files = {path: content for path, content in base.files.items() if not part.has(path)} | remote
        marks = base.marks if part is Part.CACHE else head.marks
        after = Base(serial=head.serial, push=head.pushes[-1], part=part, marks=marks, files=files)
        state = self._state.model_copy(update={"base": after})
        with ExitStack() as stack:
            busy = None
            try:
                stack.enter_context(writer_lock(self._layout))
            except BusyError as error:
                busy = error

            def require_lock() -> None:
                if busy:
                    with suppress(BusyError), writer_lock(self._layout, LOCK_WAIT_S):
                        raise MovedError
                    raise busy

            def fetch(path: str) -> Path:
                if not (file := incoming(self._layout) / remote[path].sha256).exists():
                    download(self._bucket, [index.files[path]], file.parent, Observer())
                return file

            stack.enter_context(FileLock(self._layout.live_lock))
            if any(path.startswith(paths.HISTORY) for path in remote):
                history.ensure(self._layout.history)
            sides = self._sides(remote)
            self._download(index, sides)
            merge = Merge(self._layout, sides, self._hasher, self._user, fetch)
            merge.run(base, state, index.taken, require_lock)
        self._state = state
        self._notes += merge.notes
        if SETTINGS in remote and (file := incoming(self._layout) / remote[SETTINGS].sha256).exists():
            self._keep_settings(Source(remote[SETTINGS], file))
        changed = {path for path in (*sides.base, *remote) if sides.changed_there(path)}
        self._files += sum(not path.startswith(_BOOKKEEPING) for path in changed)

    def _sides(self, remote: Mapping[str, Content]) -> Sides:
        layout = self._layout
        base = {path: content for path, content in self._state.base.files.items() if self._part.has(path)}
        local = scan_store(layout, self._part, self._hasher, self._user)
        absent = [path for path in base if path not in local and path.startswith((paths.TABLES, paths.STORE))]
        merged = {
            table: set(record.read_text(errors="surrogateescape").split("\n"))
            for table in {paths.table_of(path) for path in absent if path.startswith(paths.TABLES)}
            if (record := self._generations.current / table / MERGED).exists()
        }
        has_erased = self._state.erased != self._erased()

        def is_lost(path: str) -> bool:
            if path.startswith(paths.TABLES):
                return _name(path) not in merged.get(paths.table_of(path), ())
            if path.startswith(paths.BLOBS):
                return not (layout.removed_blobs / base[path].sha256).exists()
            if path.startswith(paths.HISTORY):
                return not (has_erased and layout.history.exists())
            return path in _NEVER_DELETED or (path.startswith(paths.FROZEN) and not layout.frozen.exists())

        lost = set(filter(is_lost, absent))
        if SETTINGS in base and not paths.place(layout, SETTINGS).exists():
            lost.add(SETTINGS)
        return Sides(base, local, remote, lost)

    def _erased(self) -> str | None:
        """Changes when an erasure is applied, which alone deletes commits."""
        content = self._hasher.content("erased", self._layout.erased)
        return content.sha256 if content else None

    def _download(self, index: Index, sides: Sides) -> None:
        layout, taken = self._layout, self._replies.batches()
        wanted, digests = [], []
        for path, content in sides.remote.items():
            if path.startswith(paths.REPLIES):
                wanted += [path] * (_name(path) not in taken)
            elif not path.startswith(_BOOKKEEPING) and sides.changed_there(path):
                wanted += [path] * (sides.mine(path) != content)
            if rows.has_digests(path) and not paths.place(layout, rows.digests_path(content)).exists():
                digests.append(rows.digests_path(content))
        if lacking := [path for path in digests if path not in index.files]:
            raise damaged(self._bucket, lacking[0])
        entries = [index.files[path] for path in (*wanted, *digests)]
        self._bytes += download(self._bucket, entries, incoming(layout), self._observer)
        for path in set(digests):
            link(incoming(layout) / index.files[path].content.sha256, paths.place(layout, path))

    def _take_replies(self, remote: Mapping[str, Content]) -> None:
        batches = {_name(path): each for path, each in remote.items() if path.startswith(paths.REPLIES)}
        taken = self._replies.batches()
        for batch in sorted(batches.keys() - taken):
            self._replies.take(batch, (incoming(self._layout) / batches[batch].sha256).read_bytes())
        self._replies.drop(taken - batches.keys())

    def _send(self, head: Head | None, version: str) -> None:
        """Uploads objects, then replaces the head. Raises MovedError if another push came first."""
        layout, state, part = self._layout, self._state, self._part
        erased, base = self._erased(), state.base.files
        with FileLock(self._layout.live_lock):
            sources = scan_store(layout, part, self._hasher, self._user)
        rows.store_digests(layout, sources)
        wanted = self._wanted(sources)
        if head and all(wanted.get(p) == base.get(p) for p in {*wanted, *base} if _is_compared(p, part)):
            self._replies.landed(self._replies.batches())
            if state.untidy:
                collect_garbage(self._bucket, head, self._index(head))
            if state.untidy or state.erased != erased:
                state.untidy, state.erased = False, erased
                state.save(layout)
            return
        require_conditional_writes(self._bucket)
        before = self._index(head) if head else Index()
        present = before.contents()
        files = {path: each for path, each in present.items() if not part.has(path)} | wanted
        self._add_digests(files, present, sources)
        new = {path: sources[path] for path, content in files.items() if present.get(path) != content}
        for path, source in new.items():
            if path.startswith(paths.TABLES) and not is_readable(str(source.file), thorough=False):
                raise MetaHarnessError(
                    f"{source.file} is damaged. Run `meta-harness doctor`, and push again."
                )
        serial, push = head.serial + 1 if head else 1, secrets.token_hex(8)
        upload = Upload(self._bucket, self._objects_for(serial), self._observer)
        index, name = upload.send(before, files.keys() - new.keys(), new, self._taken(before))
        with rows.connect() as connection:
            marks = read_marks(connection, rows.by_table(new), head.marks if head else {})
        state.workspace, state.url = state.workspace or secrets.token_hex(8), self._bucket.url
        sending = state.sending = Base(
            serial=serial,
            push=push,
            part=part,
            marks=state.base.marks if part is Part.CACHE else marks,
            files={path: each for path, each in base.items() if not part.has(path)} | wanted,
        )
        state.save(layout)
        if SETTINGS in new:
            self._keep_settings(new[SETTINGS])
        pushes = [*(head.pushes if head else ()), push][-REMEMBERED_PUSHES:]
        after = Head(workspace=state.workspace, serial=serial, pushes=pushes, index=name, marks=marks)
        changed = {*new, *present.keys() - files.keys()}
        self._files = sum(not path.startswith(_BOOKKEEPING) for path in changed)
        self._bytes = upload.sent_bytes
        # If only the answer was lost, the next try finds this push among the head's.
        if not self._bucket.put(HEAD, after.model_dump_json().encode(), over=version):
            raise MovedError
        self._landed(sending)
        state.erased = erased
        state.save(layout)
        replaced, own = {*before.objects(), head and head.index}, f".{self._token}-"
        collect_garbage(self._bucket, after, index, lambda name: name in replaced or own in name)
        state.untidy = False
        state.save(layout)

    def _objects_for(self, serial: int) -> str:
        """The start of the objects' names. On a retry they outlast other pushes, or it might never land."""
        if not self._valid_to:
            self._valid_to = serial
        elif self._valid_to < serial:
            self._valid_to, self._token = serial + _PUSHES_OUTLASTED, secrets.token_hex(4)
        return f"{self._valid_to}.{self._token}".removesuffix(".")

    def _taken(self, before: Index) -> dict[str, list[str]]:
        taken = {}
        for table in _NAMED_FILES:
            merged = (name for names, _ in self._generations.replacements(table) for name in names)
            taken[table] = sorted({*before.taken.get(table, ()), *filter(_CHOSEN_NAME.fullmatch, merged)})
        return taken

    def _wanted(self, sources: dict[str, Source]) -> dict[str, Content]:
        """What the remote is to have of this part. Adds to `sources` whatever of it may be new."""
        base, outgoing = self._state.base.files, self._layout.remote / "outgoing"
        shutil.rmtree(outgoing, ignore_errors=True)
        outgoing.mkdir()
        staying = self._add_users_files(sources, outgoing) if self._part is Part.ALL else set()
        for path, source in sources.items():
            if path.startswith((*_USER_FILES, paths.FROZEN)) and source.content != base.get(path):
                file = self._user.checked(path, source.file)
                if file != source.file and (content := self._hasher.content(f"checked/{path}", file)):
                    sources[path] = Source(content, file)
        outdated, written = self._replies.write_new(outgoing)
        sources |= {paths.REPLIES + name: Source(Content(name), outgoing / name) for name in written}
        staying |= {path for path in base if path.startswith(paths.REPLIES) and _name(path) not in outdated}
        return {path: base[path] for path in staying} | {path: s.content for path, s in sources.items()}

    def _add_users_files(self, sources: dict[str, Source], outgoing: Path) -> set[str]:
        """Returns those of the remote that stay as they are there."""
        layout, base, listing = self._layout, self._state.base.files, self._user.listing()
        if listing.problem and not base:
            raise InputError(listing.problem)
        if listing.problem:
            self._notes.append(f"The remote keeps the settings and data that it had. {listing.problem}")
        self._notes += listing.notes
        shared = {path for path in base if path.startswith((*_USER_FILES, paths.FOLDERS))}
        held = {path for path in shared if conflict_copy(layout, path).exists()}
        (empty := outgoing / "empty").touch()
        mark = Source(Content(sha256_of(empty)), empty)
        for path, file in listing.files.items():
            if file.is_dir():
                sources[paths.FOLDERS + path] = mark
            elif path not in held and (content := self._hasher.content(path, file)):
                sources[path] = Source(content, file)
        # The remote's settings may name files that the local ones do not.
        staying = shared - sources.keys() if held or not listing.is_whole else set()
        for path in shared - sources.keys() - staying:
            if path.startswith(paths.FILES) and not paths.place(layout, path).exists():
                sources[paths.GONE + path.removeprefix(paths.FILES)] = mark
        marks = (path for path in base if path.startswith(paths.GONE))
        return staying | {
            path for path in marks if paths.FILES + path.removeprefix(paths.GONE) not in sources
        }

    def _add_digests(
        self, files: dict[str, Content], present: Mapping[str, Content], sources: dict[str, Source]
    ) -> None:
        needed = {rows.digests_path(content) for path, content in files.items() if rows.has_digests(path)}
        for path in [path for path in files if path.startswith(paths.ROWS)]:
            del files[path]
        for path in needed:
            if path not in present:
                file = paths.place(self._layout, path)
                sources[path] = Source(Content(sha256_of(file)), file)
            files[path] = present[path] if path in present else sources[path].content

    def _keep_settings(self, source: Source) -> None:
        """For a merge by lines, should both sides edit them."""
        target = settings_base(self._layout, source.content)
        target.parent.mkdir(exist_ok=True)
        with atomic(target) as temporary:
            shutil.copyfile(source.file, temporary)

    def _index(self, head: Head) -> Index:
        if head.index not in self._indexes:
            self._indexes = {head.index: read_index(self._bucket, head)}
        return self._indexes[head.index]

    def _tidy(self) -> None:
        remote, removed = self._layout.remote, self._layout.removed_blobs.glob("*")
        shutil.rmtree(incoming(self._layout), ignore_errors=True)
        needed = {content.sha256 for content in self._state.base.files.values()}
        for file in (*(remote / "rows").iterdir(), *remote.glob("settings/*"), *removed):
            if file.name not in needed:
                file.unlink()


def nothing_pushed(url: str) -> InputError:
    return InputError(f"Nothing has been pushed to {url}. Check the prefix, or `push` a workspace there.")


def _is_compared(path: str, part: Part) -> bool:
    return part.has(path) and not path.startswith(paths.ROWS)


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _files_in(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.is_file())
