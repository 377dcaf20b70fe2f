"""The deployments of a workspace: one list, for `up` and for `prefect.yaml`."""

from dataclasses import dataclass, field
from typing import Any

from meta_harness.core.config.search import ScheduleConfig

_HEADER = """\
# Printed by `meta-harness deployments`, for a process worker that has meta-harness installed:
#   prefect work-pool create --type process meta-harness
#   prefect --no-prompt deploy --all
#   prefect worker start --pool meta-harness --limit 1
"""


@dataclass(frozen=True)
class Deployment:
    """`cron` is empty for one that runs only when asked."""

    name: str
    entrypoint: str
    cron: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)


def deployments(schedule: ScheduleConfig) -> list[Deployment]:
    flows = "meta_harness.flows"
    return [
        Deployment("nightly", f"{flows}.scheduled.nightly", schedule.search),
        Deployment("regression", f"{flows}.scheduled.regression", schedule.regression),
        Deployment("compaction", f"{flows}.scheduled.compaction", schedule.compaction),
        Deployment("search", f"{flows}.search.search", parameters={"more": schedule.more}),
        *(Deployment(stage, f"{flows}.stages.{stage}") for stage in ("evaluate", "analyze", "propose")),
    ]


def prefect_yaml(schedule: ScheduleConfig, workspace: str, name: str | None = None) -> str:
    """With a `name`, deployments are `FLOW/NAME`, so that workspaces can share a server."""
    import yaml

    entries = [
        {
            "name": name or each.name,
            "entrypoint": each.entrypoint,
            "work_pool": {"name": "meta-harness"},
            "parameters": {"workspace": workspace, **each.parameters},
            "schedules": [{"cron": each.cron, "timezone": schedule.timezone}] if each.cron else [],
        }
        for each in deployments(schedule)
    ]
    return _HEADER + yaml.safe_dump(
        {"name": "meta-harness", "pull": [], "deployments": entries}, sort_keys=False
    )
