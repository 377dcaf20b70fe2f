"""When a deployment's run may have the workspace."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from prefect import get_run_logger
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext

from meta_harness.core.observer import Observer
from meta_harness.store.files import read_index, write_text
from meta_harness.store.layout import Layout
from meta_harness.store.lock import LOCK_WAIT_S, BusyError, writer_lock
from meta_harness.workspace import Workspace

T = TypeVar("T")


class SkippedError(Exception):
    """The run has nothing to do."""


@contextmanager
def holding_lock(workspace: Workspace) -> Iterator[Workspace]:
    """For work that needs no open search, and still must not overlap one."""
    with writer_lock(workspace.layout, LOCK_WAIT_S):
        yield workspace


@contextmanager
def take_turn(
    root: Path, opener: Callable[[Workspace], AbstractContextManager[T]], observer: Observer
) -> Iterator[T]:
    """Opens the workspace. A deployment's run waits for its writer, where any other raises BusyError."""
    context = FlowRunContext.get()
    assert context and context.flow_run
    flow_run, told = context.flow_run, False
    with ExitStack() as stack:
        while True:
            _skip_if_covered(Layout(root), flow_run)
            try:
                # Each attempt waits a moment for the lock, and reads the settings as they are by then.
                opened = stack.enter_context(opener(Workspace(root, observer)))
                break
            except BusyError:
                if not flow_run.deployment_id:
                    raise
                if not told:
                    get_run_logger().info("Another command is writing to the workspace. Waiting for it.")
                told = True
        _skip_if_covered(Layout(root), flow_run)
        if flow_run.auto_scheduled:
            write_text(_marker(Layout(root), flow_run), json.dumps({"started": time.time()}))
        yield opened


def _skip_if_covered(layout: Layout, flow_run: FlowRun) -> None:
    """A scheduled run stands for all of its schedule that were due when it began. A retry always runs."""
    if flow_run.auto_scheduled and flow_run.run_count <= 1 and flow_run.expected_start_time:
        started = read_index(_marker(layout, flow_run)).get("started", 0)
        if flow_run.expected_start_time.timestamp() <= started:
            raise SkippedError("Another run of this schedule has started since this one fell due.")


def _marker(layout: Layout, flow_run: FlowRun) -> Path:
    return layout.store / f"schedule-{flow_run.deployment_id}.json"
