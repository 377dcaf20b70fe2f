"""Answers `eval` from the store alone, when nothing has changed since the candidate was scored."""

from contextlib import suppress

from meta_harness.analysis.connection import Analysis, Row
from meta_harness.domains.base import Domain
from meta_harness.errors import MetaHarnessError
from meta_harness.evaluation.project import Project
from meta_harness.evaluation.sources import edited, is_followed, is_harness, locate, name_of, seed_paths
from meta_harness.store.damage import find_damage
from meta_harness.store.machine import installed_elsewhere


def stored_result(project: Project, harness: str) -> Row | None:
    """What `Search.score` would return, if it would run and register nothing. Reads no data.

    None in any doubt, errors included: opening the workspace then mends or reports the cause.
    """
    # Only a run sees whether an app's files or a terminal task's images have changed.
    if project.config.app or installed_elsewhere(project.root):
        return None
    with suppress(MetaHarnessError, OSError):
        if (
            (catalog := project.unchanged_catalog())
            and type(project.domain).survey is Domain.survey
            and project.is_graded_as_before()
            and not find_damage(project.layout)
        ):
            with Analysis(catalog) as analysis:
                return _result(project, analysis, harness)
    return None


def _result(project: Project, analysis: Analysis, harness: str) -> Row | None:
    layout, domain, name = project.layout, project.domain, harness
    rows = analysis.rows("select candidate, origin from versions where is_current")
    origins = {row["candidate"]: row["origin"] for row in rows}
    if path := locate(layout, domain, origins, harness):
        name = name_of(path)
        # `edited` compares only these with their files.
        kinds = ("seed",) if name in seed_paths(domain) else ("seed", "user")
        if origins.get(name) not in kinds or not (is_followed(layout, path) and is_harness(path)):
            return None
    if edited(layout, analysis, project.hidden):
        return None
    rows = analysis.named("result", candidate=name)
    return next((row | {"spent_usd": 0.0} for row in rows if row["status"] == "evaluated"), None)
