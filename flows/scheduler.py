"""The process of `up` that deploys the flows to its own server, and runs them one at a time."""

import asyncio
import os
import sys
from datetime import UTC, datetime
from pathlib import Path
from pkgutil import resolve_name

from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import State
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.states import Crashed
from prefect.types.entrypoint import EntrypointType

from meta_harness.core.config import load_config
from meta_harness.flows.up import deployments


async def main(root: Path, ready: int) -> None:
    """Writes to the descriptor `ready` when the schedules are in place."""
    schedule = load_config(root).schedule
    runner = Runner("meta-harness", query_seconds=5, limit=1, pause_on_shutdown=False)
    async with get_client() as client:
        # A restart must not resume a search that an operator or an automation has paused.
        paused = {each.name for each in await client.read_deployments() if each.paused}
    for each in deployments(schedule):
        deployment = await resolve_name(each.entrypoint).ato_deployment(
            each.name,
            paused=each.name in paused,
            schedules=[Cron(each.cron, timezone=schedule.timezone)] if each.cron else [],
            parameters={"workspace": str(root), **each.parameters},
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        await runner.aadd_deployment(deployment)
    await _clear_leftovers()
    os.write(ready, b"1")
    await runner.start()


async def _clear_leftovers() -> None:
    """Ends or deletes the runs of an earlier `up`, so that starting does not spend money on overdue ones."""
    unfinished = FlowRunFilter.model_validate(
        {
            "state": {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING", "CANCELLING"]}},
            "expected_start_time": {"before_": datetime.now(UTC)},
        }
    )
    async with get_client() as client:
        while runs := await client.read_flow_runs(flow_run_filter=unfinished):
            for run in runs:
                if run.start_time:
                    ended: State[None] = Crashed(message="It was under way when `up` was killed.")
                    await client.set_flow_run_state(run.id, ended, force=True)
                else:
                    await client.delete_flow_run(run.id)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), int(sys.argv[2])))
