"""Which trials from before a change of data a proposer may still read.

A trace holds its own sample, and whatever its harness took from the train split and the corpus. So it is
shown only if all of that is still on show: then it cannot quote a row that has since been sealed or removed.
"""

import glob

from meta_harness.analysis.connection import Analysis
from meta_harness.analysis.scope import Scope

# The parts of a scope that may differ. Only the train rows, of all these, decide a trial.
_FREE_PARTS = ("rows ", "[objective] ", "[search] ")


def earlier_trials(analysis: Analysis, present: Scope, candidates: list[str]) -> dict[str, list[int]]:
    """For each of these that has such trials, their ids."""
    if not (candidates and (setups := _setups_with_less_train(analysis, present))):
        return {}
    rows = analysis.named("folder_earlier_trials", candidates=candidates, setups=setups)
    return {row["candidate"]: row["trial_ids"] for row in rows}


def _setups_with_less_train(analysis: Analysis, present: Scope) -> list[str]:
    """Those of the scopes that differ from the present one only in rows, and lost no train row since."""
    folder, alike = analysis.generation / "samples", {}
    for row in analysis.rows("select definition from stored('scopes') order by sealed_scope"):
        scope = Scope.from_json(row["definition"])
        is_alike = scope.setups != present.setups and _fixed(scope) == _fixed(present)
        if is_alike and (folder / f"{scope.samples}.parquet").exists():
            alike[tuple(scope.setups.values())] = scope
    if not alike:
        return []
    files = sorted({glob.escape(str(folder / f"{scope.samples}.parquet")) for scope in alike.values()})
    kept = {row["samples"]: row["kept"] for row in analysis.named("folder_kept_train", files=files)}
    # The scope gives the number, since the file may have lost rows to an erasure.
    return [
        setup
        for setups, scope in alike.items()
        if kept.get(scope.samples, 0) == _train_rows(scope)
        for setup in setups
    ]


def _fixed(scope: Scope) -> dict[str, str]:
    return {name: value for name, value in scope.parts.items() if not name.startswith(_FREE_PARTS)}


def _train_rows(scope: Scope) -> int:
    sizes = (value for name, value in scope.parts.items() if name.startswith("rows train "))
    return sum(int(size.partition("#")[0]) for size in sizes)
