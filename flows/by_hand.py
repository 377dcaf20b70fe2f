"""Events from commands that are no flow. Prefect is imported only where there is a server to tell."""

import os
from typing import Any

from meta_harness.flows.service import running_api
from meta_harness.store.layout import Layout

_TIMEOUT_S = 5


def announce_by_hand(event: str, layout: Layout, **payload: Any) -> str | None:
    """Sends it once, to the chosen server or the workspace's `up`. Returns a warning if that fails."""
    if not (os.environ.get("PREFECT_API_URL") or os.environ.get("PREFECT_PROFILE") or running_api(layout)):
        return None
    from prefect.client.orchestration import get_client
    from prefect.events import Event
    from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

    from meta_harness.flows.embedded import existing_server
    from meta_harness.flows.publisher import event_fields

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
