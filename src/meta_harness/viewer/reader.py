"""How every page reads the workspace. Nothing here returns a row or a trace of a sealed split."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from meta_harness.analysis.connection import RANKING_VIEWS, Analysis, Row, named_query
from meta_harness.analysis.earlier import Earlier, find_earlier, last_scope
from meta_harness.analysis.lookup import NotFoundError, family, find_candidate, find_trajectory
from meta_harness.evaluation.project import Project
from meta_harness.records import OWNER_ONLY_KINDS, digest
from meta_harness.viewer.paging import Query
from meta_harness.viewer.rendering import TIMELESS_PAGES

T = TypeVar("T")

RANKING_TABLES = ("candidates", "trials", "unscored_steps", "eliminations", "drops", "standings", "releases")
"""What the rows of `viewer_candidates` are made from."""
_CACHED_ANSWERS = 64


class QueryCache(dict[tuple[Any, ...], tuple[str, Any]]):
    """Answers that are slow to compute, each with the stamp that it is valid for."""


class Reader:
    """One request's access to a workspace, for one thread. Its snapshots last until `stack` is closed."""

    def __init__(
        self,
        workspace: Project,
        analysis: Analysis,
        cache: QueryCache,
        stack: ExitStack,
        earlier: Earlier | None = None,
    ) -> None:
        self.workspace = workspace
        self.analysis = analysis
        self.earlier = earlier
        """The scope that it shows, if not the present one."""
        self.present = self
        self.results: str | None = None
        """The value of `results=` that keeps a link in its scope, where a link would not find that alone."""
        self._cache, self._stack = cache, stack
        # Taken before anything is read, so that no rows are cached under a stamp that is newer than they are.
        self._stamp = self.stamp(*RANKING_TABLES)
        self._is_focused = False

    def stamp(self, *tables: str) -> str:
        """Changes when the scope or one of the tables does, since a stored file never changes."""
        return digest(self.analysis.named("viewer_stamp", tables=tables))

    def cached(self, key: tuple[Any, ...], stamp: str, compute: Callable[[], T]) -> T:
        key = (*key, self.earlier and self.earlier.scope.sealed_id)
        known, value = self._cache.get(key, ("", None))
        if known != stamp:
            value = compute()
            if len(self._cache) >= _CACHED_ANSWERS:
                self._cache.clear()
            self._cache[key] = stamp, value
        answer: T = value
        return answer

    def named(self, query: str, *tables: str, **parameters: Any) -> list[Row]:
        """The rows of a query that reads no tables but these; by default, `RANKING_TABLES`."""
        stamp = self.stamp(*tables) if tables else self._stamp
        return self.cached(
            (query, digest(parameters)), stamp, lambda: self.analysis.named(query, **parameters)
        )

    @cached_property
    def candidates(self) -> list[Row]:
        """The rows of `viewer_candidates`. In an earlier scope, without those that it never saw."""

        def compute() -> list[Row]:
            self._stack.enter_context(self.analysis.snapshot(*RANKING_VIEWS))
            rows = self.analysis.named("viewer_candidates")
            last = max((row["serial"] for row in rows if row["status"] != "pending"), default=0)
            return [row for row in rows if not self.earlier or row["serial"] <= last]

        return self.cached(("candidates",), self._stamp, compute)

    @cached_property
    def iterations(self) -> list[Row]:
        """The rows of `viewer_iterations`."""
        return self.named("viewer_iterations", "iterations", "candidates", "proposer_steps", "charges")

    def find_earlier(self, scope: str | None) -> Earlier | None:
        """A scope by either of its ids, with what has changed between it and this one."""
        if not scope:
            return None
        return self.cached(("earlier", scope), self._stamp, lambda: find_earlier(self.analysis, scope))

    def for_page(self, page: str, query: Query) -> "Reader":
        """Itself; or a reader of earlier results, if `results=` asks for them or the page would be blank."""
        wanted = query.get("results")
        if page in TIMELESS_PAGES:
            return self.present
        if self.earlier:
            return self
        if wanted == "now":
            self.results = wanted
            return self
        if wanted:
            if earlier := self.find_earlier(wanted):
                return self._at(earlier, wanted)
            if self.analysis.rows("select 1 where current_scope() = ?", [wanted]):
                return self
            raise NotFoundError("No earlier results have that id. The history lists them.")
        if not (latest := self.last_scope):
            return self
        if names := self._unscored_subjects(page, query):
            earlier = self.find_earlier(last_scope(self.analysis, *names))
            return self._at(earlier, earlier.scope.id) if earlier else self
        if page in ("candidate", "trace", "iteration") or any(
            row["score"] is not None for row in self.candidates
        ):
            return self
        earlier = self.find_earlier(latest)
        return self._at(earlier, None) if earlier else self

    @cached_property
    def last_scope(self) -> str | None:
        """The scope before this one, if any candidate was judged in it."""
        return self.cached(("last scope",), self._stamp, lambda: last_scope(self.analysis))

    def _unscored_subjects(self, page: str, query: Query) -> list[str]:
        """The candidates that a page is about, if the present scope has nothing to show of them."""
        if page == "trace":
            name = query.get("candidate", "")
            tried = "select 1 from trials where candidate = ? and split = 'search' limit 1"
            return [] if self.analysis.rows(tried, [name]) else [name]
        if page == "candidate":
            rows = [row for row in self.candidates if row["candidate"] == query.get("name")]
        elif page == "compare":
            names = query.get("candidate"), query.get("other")
            rows = [row for row in self.candidates if row["candidate"] in names and row["is_earlier"]]
        elif page == "iteration":
            rows = [row for row in self.candidates if str(row["iteration"]) == query.get("number")]
        else:
            return []
        return [row["candidate"] for row in rows] if any(row["is_earlier"] for row in rows) else []

    def _at(self, earlier: Earlier, results: str | None) -> "Reader":
        scope, workspace = earlier.scope, copy(self.workspace)
        analysis = self._stack.enter_context(Analysis(workspace.for_reading().catalog_of_scope(scope)))
        config = workspace.config
        name = scope.parts.get("[model] name", "the model of that time")
        workspace.config = config.model_copy(
            update={
                "objective": scope.objective,
                "model": config.model.model_copy(update={"name": name}),
                "search": config.search.model_copy(update={"repeats": scope.repeats}),
            }
        )
        reader = Reader(workspace, analysis, self._cache, self._stack.enter_context(ExitStack()), earlier)
        reader.present, reader.results = self, results
        return reader

    @contextmanager
    def focus(self, candidates: Sequence[Row]) -> Iterator[None]:
        """Computes once what these candidates' pages show. Within the block, query no other candidate."""
        if self._is_focused:
            yield
            return
        snapshot, names = self.analysis.snapshot, family(candidates)
        with (
            # These two come first: they read candidates and texts that the snapshot of trials leaves out.
            snapshot("wording_groups"),
            snapshot("failure_texts", candidate=names),
            snapshot("trials", source=named_query("viewer_snapshot"), candidate=names),
            snapshot("metrics", candidate=names),
            snapshot("failure_groups", candidate=[row["candidate"] for row in candidates]),
        ):
            self._is_focused = True
            try:
                yield
            finally:
                self._is_focused = False

    def version(self, name: str) -> Row:
        """The candidate's row of `versions`."""
        self._stack.enter_context(self.analysis.snapshot("versions"))
        return find_candidate(self.analysis, name)

    def trajectory(self, candidate: str, sample: str | None, repeat: int) -> Row:
        """As `find_trajectory`, but with no more than a proposer may see."""
        trial = find_trajectory(self.analysis, candidate, sample, repeat, sealed=False)
        for step in trial["steps"]:
            if step["kind"] in OWNER_ONLY_KINDS:
                step.update(output=None, withheld=True)
            elif step["kind"] == "judge":
                step.update(thinking=None)
        return trial


@contextmanager
def reading(root: Path, cache: QueryCache | None = None) -> Iterator[Reader]:
    """Opens the workspace anew, so that changed settings and data count at once."""
    workspace = Project(root)
    with workspace.analysis(register_edits=False) as analysis, ExitStack() as stack:
        yield Reader(workspace, analysis, QueryCache() if cache is None else cache, stack)
