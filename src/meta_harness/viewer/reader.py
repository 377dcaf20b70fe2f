"""One request's access to a workspace. Nothing here returns a row or a trace of a sealed split."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from meta_harness.analysis.connection import STANDINGS, Analysis, Row, named_query
from meta_harness.analysis.lookup import family, find_candidate, find_trajectory
from meta_harness.evaluation.project import Project
from meta_harness.records import OWNER_ONLY_KINDS, digest

# What the rows of `viewer_candidates` are made from.
STANDINGS_TABLES = ("candidates", "trials", "eliminations", "standings", "releases")


@dataclass
class Memo:
    """The costly standings, kept between requests for as long as their stamp holds."""

    kept: tuple[str, list[Row]] = field(default_factory=lambda: ("", []))


class Reader:
    """For one thread."""

    def __init__(self, workspace: Project, analysis: Analysis, memo: Memo) -> None:
        self.workspace = workspace
        self.analysis = analysis
        self._memo = memo
        # Taken before anything is read, so that no rows are kept under a stamp that is newer than they are.
        self._stamp = self.stamp(*STANDINGS_TABLES)
        self._is_focused = False

    def stamp(self, *tables: str) -> str:
        """Changes when the scope or one of the tables does, since a stored file never changes."""
        return digest(self.analysis.named("viewer_stamp", tables=tables))

    @cached_property
    def candidates(self) -> list[Row]:
        """The rows of `viewer_candidates`."""
        stamp, rows = self._memo.kept
        if stamp != self._stamp:
            self.analysis.keep(*STANDINGS)
            rows = self.analysis.named("viewer_candidates")
            self._memo.kept = self._stamp, rows
        return rows

    @cached_property
    def iterations(self) -> list[Row]:
        """The rows of `viewer_iterations`."""
        return self.analysis.named("viewer_iterations")

    @contextmanager
    def focus(self, candidates: Sequence[Row]) -> Iterator[None]:
        """Works out at one go what these candidates' pages show. Within the block, ask about no others."""
        if self._is_focused:
            yield
            return
        narrowed, names = self.analysis.narrowed, family(candidates)
        with (
            narrowed("trials", named_query("viewer_snapshot"), candidate=names),
            narrowed("metrics", candidate=names),
            narrowed("failure_groups", candidate=[row["candidate"] for row in candidates]),
        ):
            self._is_focused = True
            try:
                yield
            finally:
                self._is_focused = False

    def version(self, name: str) -> Row:
        """The candidate's row of `versions`."""
        self.analysis.keep("versions")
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
def reading(root: Path, memo: Memo | None = None) -> Iterator[Reader]:
    """Opens the workspace anew, so that changed settings and data count at once."""
    workspace = Project(root)
    with workspace.analysis(register_edits=False) as analysis:
        yield Reader(workspace, analysis, memo or Memo())
