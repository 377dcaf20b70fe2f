"""Keeps a workspace in step with its remote while a run, a server or a gate works in it."""

import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from meta_harness.core.config import load_config
from meta_harness.core.observer import Observer
from meta_harness.errors import MetaHarnessError
from meta_harness.evaluation.fetched_app import CloneError, fetch_app
from meta_harness.evaluation.project import Project
from meta_harness.records import digest
from meta_harness.remote import Synced, lease, pull, push
from meta_harness.store.layout import BusyError, Layout
from meta_harness.store.ledger import Ledger
from meta_harness.store.remote.bucket import (
    RemoteDeniedError,
    RemoteUnavailableError,
    S3Bucket,
    checked_address,
)
from meta_harness.store.remote.lease import end_lease
from meta_harness.store.runs import settle_runs

T = TypeVar("T")

PATIENCE_S = 900.0
"""How long a run waits for a remote that does not answer, before it starts and once it is done."""
_BRIEF_PATIENCE_S = 20.0
_POLL_S = 0.5
_UNPUSHED_SHARE = 0.02
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 30.0


def is_address(where: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(where)


@contextmanager
def shared(
    where: str | os.PathLike[str], observer: Observer, *, holder: str | None = None, wait_s: float = 0
) -> Iterator[Path]:
    """Yields the folder to work in: a temporary copy for an address, and else the workspace's own.

    With a remote, it holds the lease, pulls first, and pushes every `[store] sync_s` and however the block
    ends. Raises BusyError if another still has the lease after `wait_s`.
    """
    url = checked_address(os.fspath(where)) if is_address(where) else load_config(Path(where)).store.remote
    if url is None:
        yield Path(where)
        return
    with ExitStack() as stack:
        for dead in _leftovers(url) if is_address(where) else ():
            with suppress(MetaHarnessError, FileNotFoundError):
                end_lease(S3Bucket(url), dead.has_work.read_text())
        turn = partial(lease, url, holder=holder, wait_s=wait_s, observer=observer)
        held = _retrying(lambda: stack.enter_context(turn()), observer)
        if is_address(where):
            _push_leftovers(url, observer)
            copy = stack.enter_context(_temporary_copy(url, held.token, observer))
            root = copy.root
        else:
            copy, root = None, Path(where)
            # A push pulls too, and shows now, before anything is spent, whether the work can be sent.
            _report(_retrying(partial(push, root, url), observer), observer)
        send = partial(push, root, url, files=False)
        failure: BaseException | None = None
        try:
            with _pushing(root, url, observer):
                yield root
        except BaseException as error:
            failure = error
            raise
        finally:
            if held.lost:
                observer.note("The lease ran out meanwhile, and another took it. The push merges both runs.")
            # Whoever has sent a signal will not wait long.
            is_hurried = failure is not None and not isinstance(failure, Exception)
            try:
                _report(_retrying(send, observer, _BRIEF_PATIENCE_S if is_hurried else PATIENCE_S), observer)
            except MetaHarnessError as error:
                unsent = (
                    f"The last of this run's work is only in {root}. The next run on this machine pushes it, "
                    f"and so does `meta-harness -C {root} push --store-only`. {error}"
                )
                if failure is None:
                    raise MetaHarnessError(unsent) from None
                observer.note(unsent)
            else:
                observer.note(f"All is pushed to {url}.")
                if copy:
                    copy.has_work.unlink()


@contextmanager
def following(project: Project, observer: Observer, *, sending: bool = True) -> Iterator[None]:
    """For a server: takes releases from the remote, if there is one, and sends what was served and labelled.

    It takes no lease, and never sends settings or data. While the remote is away, the server goes on.
    """
    root, settings = project.root, project.config.store
    if not settings.remote:
        yield
        return

    def send() -> None:
        nonlocal sending
        try:
            if sending:
                _report(push(root, files=False), observer, once=told)
        except RemoteDeniedError:
            # If the keys cannot read either, this raises, and the next round tries to send again.
            pull(root)
            sending = False
            observer.note(f"These keys only read {settings.remote}, so requests and labels stay here.")

    def exchange() -> None:
        # Changes that cannot be merged beside a running search wait until it has ended.
        with suppress(BusyError):
            _report(pull(root), observer, once=told)
        with suppress(BusyError):
            send()

    told: set[str] = set()
    try:
        with _repeating(exchange, settings.sync_s, observer, at_once=True):
            yield
    finally:
        try:
            send()
        except MetaHarnessError as error:
            observer.note(f"The last requests and labels stay here until the next push. {error}")


@contextmanager
def shared_cache(project: Project, observer: Observer) -> Iterator[None]:
    """For a gate: takes the remote's cached replies, and gives back new ones if its keys can write.

    It takes no lease, and if the remote fails, the gate only pays for more calls.
    """
    if not (url := project.config.store.remote):
        yield
        return
    is_readable = True
    try:
        _retrying(partial(pull, project.root, only_cache=True), observer, _BRIEF_PATIENCE_S)
    except MetaHarnessError as error:
        is_readable = not isinstance(error, RemoteDeniedError)
        observer.note(f"Going on without the remote's cached replies. {error}")
    try:
        yield
    finally:
        try:
            if is_readable:
                _retrying(partial(push, project.root, only_cache=True), observer, _BRIEF_PATIENCE_S)
        except RemoteDeniedError:
            observer.note(f"These keys only read {url}, so new replies are not shared.")
        except MetaHarnessError as error:
            observer.note(f"New replies are not shared. {error}")


class _Copy:
    """A private folder with a workspace in it. The system frees its lock when its process dies."""

    def __init__(self, folder: Path, url: str) -> None:
        self.folder = folder
        # Events and artifacts are named after the workspace's folder.
        self.root = folder / "workspace" / url.rpartition("/")[2]
        self.lock = FileLock(folder / "lock", timeout=0)
        self.has_work = folder / "unpushed"
        """Exists while the copy may hold what the remote lacks, and has the token of its run's lease."""

    @staticmethod
    def prefix(url: str) -> str:
        return f"meta-harness-copy-{digest(url)}-"


@contextmanager
def _temporary_copy(url: str, token: str, observer: Observer) -> Iterator[_Copy]:
    copy = _Copy(Path(tempfile.mkdtemp(prefix=_Copy.prefix(url))).resolve(), url)
    with copy.lock:
        try:
            pulled = _retrying(partial(pull, copy.root, url, observer=observer), observer)
            observer.note(f"Pulled {pulled.bytes / 1e6:,.1f} MB from {url}.")
            project = Project(copy.root)
            _retrying(partial(fetch_app, project, observer), observer)
            _fetch_image(project)
            copy.has_work.write_text(token)
            yield copy
        finally:
            if not copy.has_work.exists():
                shutil.rmtree(copy.folder, ignore_errors=True)


def _fetch_image(project: Project) -> None:
    """Results belong to an image's id. If the first trial pulled a newer one, the run's would be outdated."""
    from meta_harness.runtime import Runtime

    config = project.config
    if config.sandbox.kind != "local" and project.layout.images.exists():
        # A run that needs no sandbox must not fail for the lack of one.
        with suppress(MetaHarnessError):
            _ = Runtime(config.sandbox, project.root, (project.root,), 1, Observer(), config.app).sandbox


@contextmanager
def _pushing(root: Path, url: str, observer: Observer) -> Iterator[None]:
    """Also pushes early after much spending, which bounds the dollars that an eviction can hide."""
    config = load_config(root)
    with Ledger(Layout(root).ledger) as ledger:
        last = ledger.paid_beyond(0)[0]

        def send() -> None:
            nonlocal last
            last = ledger.paid_beyond(last)[0]
            try:
                push(root, url, files=False)
            except BusyError:
                # Another's candidates or release cannot be merged beside the run. What was paid for can go.
                push(root, url, only_cache=True)

        def has_spent_much() -> bool:
            return ledger.paid_beyond(last)[1] > _UNPUSHED_SHARE * config.budget.usd

        with _repeating(send, config.store.sync_s, observer, sooner=has_spent_much):
            yield


def _leftovers(url: str) -> Iterator[_Copy]:
    """The copies of runs on this machine that were killed, or could not push. Each is locked in its turn."""
    for folder in Path(tempfile.gettempdir()).resolve().glob(f"{_Copy.prefix(url)}*"):
        copy = _Copy(folder, url)
        with suppress(Timeout, FileNotFoundError):
            # Others may write to the temporary folder.
            if not folder.is_symlink() and folder.stat().st_uid == os.getuid():
                with copy.lock:
                    yield copy


def _push_leftovers(url: str, observer: Observer) -> None:
    for copy in _leftovers(url):
        try:
            if copy.has_work.exists():
                settle_runs(Layout(copy.root))
                _report(_retrying(partial(push, copy.root, url, files=False), observer), observer)
                observer.note("Pushed what an earlier run had left on this machine.")
        except MetaHarnessError as error:
            observer.note(f"An earlier run's work is still only in {copy.root}. {error}")
        else:
            shutil.rmtree(copy.folder, ignore_errors=True)


def _retrying(action: Callable[[], T], observer: Observer, patience_s: float | None = None) -> T:
    """Tries again while the failure may pass."""
    patience_s = PATIENCE_S if patience_s is None else patience_s
    started, pause_s = time.monotonic(), _FIRST_PAUSE_S
    while True:
        try:
            return action()
        except (RemoteUnavailableError, CloneError) as error:
            # Most clones fail for a wrong name or login, which waiting does not mend.
            limit_s = min(patience_s, _BRIEF_PATIENCE_S) if isinstance(error, CloneError) else patience_s
            if time.monotonic() + pause_s > started + limit_s:
                raise
            if pause_s == _FIRST_PAUSE_S:
                observer.note(f"Trying again for up to {limit_s:g} seconds: {error}")
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


@contextmanager
def _repeating(
    action: Callable[[], object],
    every_s: float,
    observer: Observer,
    *,
    at_once: bool = False,
    sooner: Callable[[], bool] = lambda: False,
) -> Iterator[None]:
    """In a thread, so that the remote never holds up or fails a trial. Each outage is noted once."""
    ended = threading.Event()

    def repeat() -> None:
        is_failing, due = False, time.monotonic() + every_s * (not at_once)
        while not ended.wait(min(_POLL_S, max(0, due - time.monotonic()))):
            try:
                if time.monotonic() < due and not sooner():
                    continue
                action()
            except Exception as error:
                if not is_failing:
                    observer.note(f"The work goes on here, and is pushed later. {error}")
                is_failing = True
            else:
                if is_failing:
                    observer.note("The remote is up to date again.")
                is_failing = False
            due = time.monotonic() + every_s

    thread = threading.Thread(target=copy_context().run, args=[repeat], name="remote", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _report(synced: Synced, observer: Observer, once: set[str] | None = None) -> None:
    """With `once`, only the notes that are not in it yet."""
    told = set() if once is None else once
    conflicts = (
        f"{path} differs here and on the remote. Yours is used; `pull` says what to do."
        for path in synced.conflicts
    )
    for note in (*synced.notes, *conflicts):
        if note not in told:
            told.add(note)
            observer.note(note)
