"""Sends artifacts and events to Prefect, without ever delaying or failing the work that they describe."""

import re
import threading
from contextvars import copy_context
from pathlib import Path
from typing import Any, Self
from uuid import UUID

from prefect import get_run_logger
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.events import emit_event
from prefect.runtime import flow_run

_PAUSE_S = 5
_CLOSE_S = 15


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
    emit_event(**event_fields(event, workspace, payload))


class Publisher:
    """Keeps one artifact for each name up to date. Of the versions put during a pause, the last is sent."""

    def __init__(self, workspace: Path) -> None:
        self._prefix = slug(workspace)
        self._waiting: dict[str, tuple[str, Any, str]] = {}
        self._ids: dict[str, UUID] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=copy_context().run, args=[self._send_all], daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join(_CLOSE_S)

    def put(self, name: str, kind: str, data: Any, description: str) -> None:
        self._waiting[name] = (kind, data, description)

    def _send_all(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(_PAUSE_S)
            for name in list(self._waiting):
                try:
                    self._send(name, *self._waiting.pop(name))
                except Exception as error:
                    get_run_logger().warning("The artifact `%s` was not saved: %s", name, error)

    def _send(self, name: str, kind: str, data: Any, description: str) -> None:
        with get_client(sync_client=True) as client:
            if name in self._ids:
                client.update_artifact(self._ids[name], ArtifactUpdate(data=data, description=description))
                return
            key, owner = f"{self._prefix}-{name}", UUID(flow_run.id)
            artifact = ArtifactCreate(
                key=key, type=kind, data=data, description=description, flow_run_id=owner
            )
            self._ids[name] = client.create_artifact(artifact).id
