"""The process of `up` that deploys the flows to its own server, and runs them one at a time."""

import asyncio
import json
import os
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from pkgutil import resolve_name
from uuid import UUID

from prefect.client.orchestration import PrefectClient, get_client
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.states import Cancelled, Crashed, Scheduled
from prefect.types.entrypoint import EntrypointType

from meta_harness.core.config import Config, load_config
from meta_harness.flows.descriptions import TAG_MARK, described
from meta_harness.flows.up import deployments

_WATCH_S = 5


async def main(root: Path, ready: int) -> None:
    """When the schedules are in place, writes a line of JSON to the descriptor `ready`."""
    config = load_config(root)
    runner = Runner("meta-harness", query_seconds=5, limit=1, pause_on_shutdown=False)
    async with get_client() as client:
        before = {each.name: each for each in await client.read_deployments() if not each.work_pool_name}
    ids, paused = {}, []
    for each in deployments(config.schedule):
        # The UI has a switch for the deployment and one for its schedule. A restart must turn neither on.
        old = before.get(each.name)
        is_paused = bool(old and old.paused)
        is_active = not (old and old.schedules) or any(schedule.active for schedule in old.schedules)
        cron = [Cron(each.cron, timezone=config.schedule.timezone, active=is_active)] if each.cron else []
        deployment = await resolve_name(each.entrypoint).ato_deployment(
            each.name,
            paused=is_paused,
            schedules=cron,
            parameters={"workspace": str(root)},
            entrypoint_type=EntrypointType.MODULE_PATH,
            **described(each.name, config),
        )
        ids[each.name] = await runner.aadd_deployment(deployment)
        paused += [each.name] * (is_paused or not is_active)
    async with get_client() as client:
        queued = [run.name for run in await _leftovers(client) if await settle(client, run)]
    os.write(ready, f"{json.dumps({'paused': paused, 'queued': queued})}\n".encode())
    follower = asyncio.create_task(_follow_settings(root, config, ids))
    await runner.start()
    follower.cancel()


async def _leftovers(client: PrefectClient) -> list[FlowRun]:
    """The unfinished runs of an earlier `up`. A work pool's are left to its worker, which may be running."""
    unfinished = FlowRunFilter.model_validate(
        {
            "state": {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING", "CANCELLING"]}},
            "expected_start_time": {"before_": datetime.now(UTC)},
        }
    )
    runs: list[FlowRun] = []
    while page := await client.read_flow_runs(flow_run_filter=unfinished, offset=len(runs)):
        runs += page
    return [run for run in runs if not run.work_pool_name]


async def settle(client: PrefectClient, run: FlowRun) -> bool:
    """Ends a run that an earlier `up` left, or keeps it queued and returns True.

    A run that somebody asked for stays. A schedule's missed runs go, so that starting spends nothing unasked.
    """
    state: State[None]
    if run.state_type == StateType.CANCELLING:
        state = Cancelled(message="Finished work is kept.")
    elif run.state_type == StateType.RUNNING or not run.deployment_id:
        state = Crashed(message="It was under way when `up` was killed. Finished work is kept.")
    elif run.auto_scheduled and not run.start_time:
        await client.delete_flow_run(run.id)
        return False
    elif run.state_type == StateType.PENDING:
        state = Scheduled(message="It was about to start when `up` was killed.")
    else:
        return True
    await client.set_flow_run_state(run.id, state, force=True)
    return state.is_scheduled()


async def _follow_settings(root: Path, shown: Config, ids: dict[str, UUID]) -> None:
    """Runs read the settings as they are then, so the deployments' pages must follow an edit."""
    while True:
        await asyncio.sleep(_WATCH_S)
        # A file that is being edited may not load, and the server may be busy. The next round tries again.
        with suppress(Exception):
            config = load_config(root)
            for name, id_ in ids.items():
                if (fields := described(name, config)) != described(name, shown):
                    async with get_client() as client:
                        tags = (await client.read_deployment(id_)).tags
                        fields["tags"] += [tag for tag in tags if not tag.startswith(TAG_MARK)]
                        await client.update_deployment(id_, DeploymentUpdate(**fields))
            shown = config


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), int(sys.argv[2])))
