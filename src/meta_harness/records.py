"""The frozen records that pass between the parts."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import astuple, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import orjson

from meta_harness.errors import InputError

Status = Literal["ok", "error", "timeout", "oom", "invalid_output"]
MAIN_DATASET = "main"
OPEN_SPLITS = ("train", "search")
"""The splits that are not held out."""
REVISION = 2
"""Raise it when a change to meta-harness itself can change a score. Stored trials then stop being current."""
SETUP_PREFIX = f"r{REVISION}-"


def digest(*parts: Any, length: int = 16) -> str:
    """A stable hexadecimal identity for JSON-like values."""
    return hashlib.sha256(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)).hexdigest()[:length]


def input_key(text: str) -> str:
    """The same for inputs that count as the same."""
    from meta_harness.harness import labels  # Slow to import, and no reader needs it.

    return digest(labels.fold(text))


LazyText = str | Callable[[], str]
"""A text, or a function that fetches it."""


def fetch(text: LazyText) -> str:
    return text if isinstance(text, str) else text()


class _Text:
    """A field that is given a `LazyText`, and reads as a text."""

    def __set_name__(self, _: type, name: str) -> None:
        self._slot = f"lazy_{name}"

    def __get__(self, sample: "Sample", _: type | None = None) -> str:
        # On the class this raises AttributeError, which tells `dataclass` that there is no default.
        return fetch(getattr(sample, self._slot))

    def __set__(self, sample: "Sample", text: LazyText) -> None:
        object.__setattr__(sample, self._slot, text)


class _Targets:
    """A field that reads as the target alone if it is given None."""

    def __get__(self, sample: "Sample", _: type | None = None) -> tuple[str, ...]:
        targets: tuple[str, ...] | None = sample._targets  # type: ignore[attr-defined]
        return (sample.target,) if targets is None else targets

    def __set__(self, sample: "Sample", targets: tuple[str, ...] | None) -> None:
        object.__setattr__(sample, "_targets", targets)


@dataclass(frozen=True)
class Sample:
    """One row of a dataset. `targets` holds each right label; `target` is the same as one text.

    The `input` and `target` of a large file's row are on disk, and are read at each use.
    """

    __slots__ = ("_targets", "dataset", "lazy_input", "lazy_target", "sample_id", "split")

    sample_id: str
    dataset: str
    split: str
    input: _Text = _Text()
    target: _Text = _Text()
    targets: _Targets = _Targets()

    if TYPE_CHECKING:

        @property
        def lazy_input(self) -> LazyText: ...

        @property
        def lazy_target(self) -> LazyText: ...

    def with_target(
        self, target: LazyText, targets: tuple[str, ...] | None = None, sample_id: str | None = None
    ) -> "Sample":
        """As `replace`, which would bring the input into memory."""
        return Sample(sample_id or self.sample_id, self.dataset, self.split, self.lazy_input, target, targets)

    def __reduce__(self) -> tuple[type["Sample"], tuple[Any, ...]]:
        return Sample, astuple(self)


BASELINE = "baseline"
"""The name of an app's one seed: the app as it is."""
HARNESS_FILE = "harness.py"
RESERVED_NAMES = ("parent.py", "proposal.json", "score.json", "trajectory")
"""The proposer's folder has these beside a harness's own files."""
MAX_TREE_FILES, MAX_TREE_BYTES = 10_000, 100_000_000
_MAX_PATH_BYTES, _MAX_NAME_BYTES, _MAX_DEPTH = 1000, 255, 32


class File(NamedTuple):
    """One entry of a tree."""

    sha256: str
    size: int
    executable: bool = False


@dataclass(frozen=True)
class Tree:
    """A candidate's files. Contents are read when asked for, and a pickled tree carries them all."""

    files: Mapping[str, File] = field(default_factory=dict)
    """By relative path, with `/` between folders."""
    load: Callable[[str], bytes] = field(default=dict[str, bytes]().__getitem__, compare=False, repr=False)
    """The content that has a SHA-256."""

    @staticmethod
    def of(source: str) -> "Tree":
        """A lone `harness.py`."""
        return Tree().changed({HARNESS_FILE: source.encode()})

    def changed(
        self, written: Mapping[str, bytes], deleted: Collection[str] = (), executable: Collection[str] = ()
    ) -> "Tree":
        """A tree with these changes. `executable` names those of the written files that are.

        Raises InputError for a path that is not safe to write below a folder.
        """
        files, contents = dict(self.files), {}
        for path in deleted:
            del files[path]
        for path, data in written.items():
            check_path(path)
            files[path] = File(hashlib.sha256(data).hexdigest(), len(data), path in executable)
            contents[files[path].sha256] = data
        if both := folders_of(files) & files.keys():
            raise InputError(f"{min(both)!r} is both a file and a folder. Rename or delete one.")
        load = self.load
        return Tree(dict(sorted(files.items())), lambda key: contents[key] if key in contents else load(key))

    def read(self, path: str) -> bytes:
        return self.load(self.files[path].sha256)

    def text(self, path: str) -> str | None:
        """None for a binary file."""
        try:
            text = self.read(path).decode()
        except UnicodeDecodeError:
            return None
        return None if "\0" in text and not path.endswith(".py") else text

    def write(self, folder: Path, *, read_only: bool = False) -> None:
        """Writes its files below a folder that has none of them."""
        for path, file in self.files.items():
            (target := folder / path).parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(self.read(path))
            target.chmod((0o555 if file.executable else 0o444) | (0 if read_only else 0o200))

    def differences(self, other: "Tree") -> list[str]:
        """The paths that only one tree has, or that differ in content or mode. Reads no content."""
        return sorted({path for path, _ in self.files.items() ^ other.files.items()})

    def describe_change(self, before: "Tree", path: str) -> str:
        """What happened to one of the `differences`, in a word or two."""
        old, new = before.files.get(path), self.files.get(path)
        if old is None or new is None:
            return "added" if new else "deleted"
        words = ["edited"] * (old.sha256 != new.sha256)
        if old.executable != new.executable:
            words.append("made executable" if new.executable else "no longer executable")
        return ", ".join(words)

    @cached_property
    def source(self) -> str:
        """The text of `harness.py`; empty if there is none."""
        return self.text(HARNESS_FILE) or "" if HARNESS_FILE in self.files else ""

    @property
    def is_lone_harness(self) -> bool:
        """Whether `source` says all that there is to say of it."""
        return len(self.files) == 1 and self == Tree.of(self.source)

    @cached_property
    def version(self) -> str:
        if self.is_lone_harness:
            return digest(self.source)
        return digest({path: (file.sha256, file.executable) for path, file in self.files.items()})

    def __hash__(self) -> int:
        return hash(self.version)

    def __reduce__(self) -> tuple[type["Tree"], tuple[Any, ...]]:
        contents = {file.sha256: self.load(file.sha256) for file in self.files.values()}
        return Tree, (dict(self.files), contents.__getitem__)


def is_ignored(name: str) -> bool:
    """Whether an entry of a harness's folder is left out of its tree. Hidden ones include `.env`."""
    return name.startswith(".") or name == "__pycache__"


def folders_of(paths: Iterable[str]) -> set[str]:
    """Every folder above these paths, apart from the top one."""
    found = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in found:
            found.add(path)
    return found


def check_path(path: str) -> None:
    """Raises InputError unless a tree may have this path."""
    names = path.split("/")
    if not path.isprintable() or "\\" in path:
        problem = "has a backslash, or a character that is not printable UTF-8"
    elif any(name.lower() in ("", ".", "..", ".git") for name in names):
        problem = "must be relative, with no part that is `.`, `..` or `.git`"
    elif (
        len(names) > _MAX_DEPTH
        or len(path.encode()) > _MAX_PATH_BYTES
        or any(len(name.encode()) > _MAX_NAME_BYTES for name in names)
    ):
        problem = "is too long or too deep"
    else:
        return
    raise InputError(f"The path {path[:100]!a} {problem}. Rename it.")


@dataclass(frozen=True, slots=True)
class Candidate:
    """One harness, and where it came from."""

    name: str
    tree: Tree
    parent: str | None = None
    """A name, or `NAME@VERSION` where the name means other files by now."""
    hypothesis: str = ""
    origin: str = "user"
    """`seed`, `control`, `user`, `merge`, or the kind of proposer that wrote it."""
    iteration: int = 0
    predicate: str | None = None
    """A Python expression over `text` that says which inputs the change applies to."""

    @property
    def version(self) -> str:
        return self.tree.version

    @property
    def source(self) -> str:
        return self.tree.source


OWNER_ONLY_KINDS = ("phase", "log")
"""Steps whose output may quote what grades a sample. A proposer is shown them without it."""


class Step(NamedTuple):
    """One traced event in a trial."""

    kind: str
    input: str | None = None
    output: str | None = None
    duration_s: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float = 0.0
    cached: bool = False
    detail: str | None = None
    """A JSON object with whatever else this kind of step knows."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """How one piece of work in the sandbox ended. `output` is untrusted JSON."""

    status: Status
    output: Any = None
    error: str | None = None
    """One line, such as `KeyError: 'x'`."""
    error_site: str | None = None
    """The innermost frame of the candidate's code: `retrieve:42` in harness.py, else `rank.py:best:7`."""
    own_s: float = field(default=0.0, compare=False)
    """The time that the candidate's code took, with no request under way."""


@dataclass(frozen=True, slots=True)
class SolveLimits:
    """The limits of one `solve` whose requests take time and change the world."""

    timeout_s: float
    """For the harness's own time and `served_s` together."""
    max_requests: int
    served_s: Callable[[], float]
    """The time so far that the host has spent on requests, and charges to the harness."""
    before_restart: Callable[[], None]
    """Called before the sandbox repeats the solve. It may raise to prevent that."""
    alone: bool = False
    """Have the sandbox to itself."""


@dataclass(frozen=True, slots=True)
class Grade:
    """A domain's verdict on one attempt."""

    status: Status
    score: float = 0.0
    prediction: str | None = None
    predictions: tuple[str, ...] = ()
    """Each predicted label, spelt as in the label set where it is in it."""
    error: str | None = None
    error_site: str | None = None
    feedback: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Trial:
    """One attempt at one sample, with its trajectory."""

    sample: Sample
    repeat: int
    grade: Grade
    steps: list[Step]
    retrieved_labels: list[str] | None
    """Labels of the retrieved documents; None when the harness retrieved nothing labelled."""
    started_at: float
    duration_s: float
    latency_s: float | None = None
    """What it would take alone, with no cache. None if a cached reply was never timed."""
