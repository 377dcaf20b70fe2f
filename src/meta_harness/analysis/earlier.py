"""Results from before a change of data, model or settings: their scope, and what has changed since."""

from dataclasses import dataclass, replace

from meta_harness.analysis.connection import Analysis
from meta_harness.analysis.scope import Scope, is_outdated
from meta_harness.core.text import counted

UPGRADED = "meta-harness was upgraded, and now runs and grades trials differently"
UNKNOWN = "the data, the model, a setting or the version of meta-harness changed"
_SENTENCES = {
    "version": UPGRADED,
    "scorer": "the scorer, or a file or setting that it uses, changed",
    "corpus": "the corpus or its settings changed",
    "images": "a container image was rebuilt",
    "environment": "the app's dependencies changed",
}


@dataclass(frozen=True)
class Earlier:
    """A scope that is not the present one."""

    scope: Scope
    changes: list[str]
    """What is different now, in clauses."""

    @property
    def reason(self) -> str:
        return "; ".join(self.changes)


def last_scope(analysis: Analysis, *candidates: str) -> str | None:
    """The latest scope, other than the present one, in which any candidate or one of these was judged."""
    rows = analysis.named("earlier_scope", candidates=list(candidates))
    return rows[0]["scope"] if rows else None


def find_earlier(analysis: Analysis, scope_id: str) -> Earlier | None:
    """By its `id` or its `sealed_id`. None if nothing is known of it."""
    rows = analysis.named("scope_definitions", scope=scope_id)
    present = next((Scope.from_json(row["definition"]) for row in rows if row["is_present"]), None)
    stored = [Scope.from_json(row["definition"]) for row in rows if not row["is_present"]]
    if not present or scope_id in (present.id, present.sealed_id):
        return None
    if not stored:
        return _inferred(analysis, scope_id, present)
    for scope in stored:
        if (analysis.generation / "samples" / f"{scope.samples}.parquet").exists():
            return Earlier(scope, changes(scope.parts, present.parts))
    return Earlier(replace(stored[0], samples=present.samples), changes(stored[0].parts, present.parts))


def _inferred(analysis: Analysis, scope_id: str, present: Scope) -> Earlier | None:
    """0.2.0 stored no definitions. Its trials tell their setups, and are read over the present samples."""
    setups = {row["dataset"]: row["setup"] for row in analysis.named("earlier_setups", scope=scope_id)}
    if not setups:
        return None
    scope = replace(present, id=scope_id, setups=present.setups | setups, parts={})
    return Earlier(scope, [UPGRADED if is_outdated(setups.values()) else UNKNOWN])


def changes(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """What differs between the `parts` of two scopes."""
    names = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    if any(name.startswith("rows ") for name in names) and "corpus" in names:
        # A corpus may be made from the train split, and cleaned of the others.
        names.remove("corpus")
    return [_change(name, before.get(name), now.get(name)) for name in names] or [UNKNOWN]


def _change(name: str, before: str | None, now: str | None) -> str:
    old, new = ((value or "").partition("#")[0] for value in (before, now))
    if name.startswith("rows "):
        _, split, dataset = name.split(" ", 2)
        rows = f"the {split} split" + f" of {dataset}" * (dataset != "main")
        if old == new:
            return f"rows of {rows} changed"
        return f"{rows} went from {int(old or 0):,} to {counted(int(new or 0), 'row')}"
    if name in _SENTENCES:
        return _SENTENCES[name]
    if before is None or now is None:
        return f"{name} was {'removed' if now is None else 'set'}"
    return f"{name} changed" + f" from {old} to {new}" * bool(old and new)
