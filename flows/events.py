"""The events that Prefect's automations can act on. Importing this module does not import Prefect."""

import os
import re
from pathlib import Path
from typing import Any

from meta_harness.flows.up import running_api
from meta_harness.store.layout import Layout

_TIMEOUT_S = 5


def slug(workspace: Path) -> str:
    """The folder's name in the letters that Prefect allows in a key."""
    return "-".join(re.findall("[a-z0-9]+", workspace.name.lower())) or "workspace"


def event_fields(event: str, workspace: Path, payload: dict[str, Any]) -> dict[str, Any]:
    resource = {
        "prefect.resource.id": f"meta-harness.workspace.{slug(workspace)}",
        "prefect.resource.name": workspace.name,
    }
    return {"event": f"meta-harness.{event}", "resource": resource, "payload": payload}


def announce(event: str, workspace: Path, **payload: Any) -> None:
    """Emits `meta-harness.EVENT`. Prefect queues it, and logs a failure to send it."""
    from prefect.events import emit_event

    emit_event(**event_fields(event, workspace, payload))


def announce_from_command(event: str, layout: Layout, **payload: Any) -> str | None:
    """Sends it once, to the chosen server or the workspace's `up`. Returns a warning if that fails."""
    if not (os.environ.get("PREFECT_API_URL") or os.environ.get("PREFECT_PROFILE") or running_api(layout)):
        return None
    from prefect.client.orchestration import get_client
    from prefect.events import Event
    from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

    from meta_harness.flows.embedded import existing_server

    # Not through `emit_event`, whose queue would hold the command up while a server is down.
    body = [Event(**event_fields(event, layout.root, payload)).model_dump(mode="json")]
    try:
        with existing_server(layout) as url, temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
            if url:
                with get_client({"timeout": _TIMEOUT_S}, sync_client=True) as client:
                    client.request("POST", "/events", json=body)
    except Exception as error:
        return f"Prefect was not told of this {event}: {error}"
    return None
