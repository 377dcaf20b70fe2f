"""What all flows share: their server, waiting for the workspace, and the names of their final states."""

import json
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

from prefect import Flow, get_run_logger
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext, TaskRunContext
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelled, Completed, Failed

from meta_harness.core.observer import Observer
from meta_harness.errors import BudgetExhaustedError, InputError, MetaHarnessError
from meta_harness.flows.embedded import prefect_server
from meta_harness.flows.events import announce
from meta_harness.flows.reporting import Progress, Publisher, Reporter, RunLog
from meta_harness.search import Search
from meta_harness.store.files import read_index, write_text
from meta_harness.store.layout import LOCK_WAIT_S, BusyError, Layout, writer_lock
from meta_harness.workspace import Workspace

P = ParamSpec("P")
T = TypeVar("T")


class RegressionError(MetaHarnessError):
    """The live harness scores less than it did."""


_FAILURE_NAMES = {BudgetExhaustedError: "BudgetReached", RegressionError: "Regression"}


class _WorkspaceFlow(Flow[P, T]):
    """Left alone, a flow that is called would use the active profile, or start a server with no password."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if FlowRunContext.get() or TaskRunContext.get():
            # A subflow belongs on its parent's server.
            return super().__call__(*arguments, **options)
        workspace = _absolute(arguments[0] if arguments else options.get("workspace", ""))
        with prefect_server(Layout(workspace)) as ready:
            ready.result()
            return super().__call__(*arguments, **options)

    def with_options(self, **options: Any) -> Flow[P, T]:
        copy = super().with_options(**options)
        copy.__class__ = type(self)
        return copy


def workspace_flow(body: Callable[P, T]) -> Flow[P, T]:
    """Makes a flow of a function whose first parameter is `workspace`. Runs are named as `search tickets`."""
    verb = body.__name__
    return _WorkspaceFlow(
        _with_final_states(body),
        flow_run_name=lambda: f"{verb} {Path(flow_run.parameters.get('workspace') or '').name}".strip(),
    )


def _with_final_states(body: Callable[P, T]) -> Callable[P, T]:
    """Ends the flow run with our own errors' message and no traceback. Its caller still gets the error."""

    @wraps(body)
    def ending(*arguments: P.args, **options: P.kwargs) -> Any:
        try:
            return body(*arguments, **options)
        except SkippedError as reason:
            return Completed(name="Skipped", message=str(reason))
        except MetaHarnessError as error:
            return Failed(name=_FAILURE_NAMES.get(type(error), "Failed"), message=str(error), data=error)
        except KeyboardInterrupt:
            if not (deployment.id and _is_cancelled()):
                raise
            return Cancelled(message="Finished work is kept.")

    return ending


def _is_cancelled() -> bool:
    """Prefect cancels with SIGTERM, and with our handler in place would record a crash."""
    with suppress(Exception), get_client(sync_client=True) as client:
        state = client.read_flow_run(UUID(flow_run.id)).state
        return bool(state and (state.is_cancelling() or state.is_cancelled()))
    return False


def announce_budget(search: Search, error: BudgetExhaustedError) -> None:
    scope, spent_usd = "iteration" if error.scope == "iteration" else "run", search.budget.spent_usd
    announce("budget-reached", search.project.root, scope=scope, spent_usd=spent_usd, message=str(error))


def _absolute(workspace: str | Path) -> Path:
    # A worker runs a flow in a temporary folder, where a relative path means nothing.
    if not Path(workspace).is_absolute():
        raise InputError(
            f"A flow needs `workspace` as an absolute path, and got {str(workspace)!r}. "
            "For a deployment, set META_HARNESS_WORKSPACE to one and run `prefect deploy --all` again."
        )
    return Path(workspace)


def open_publisher(workspace: str | Path) -> Publisher:
    """What every flow begins with. Also checks the path, and makes SIGTERM unwind the flow."""
    root = _absolute(workspace)
    if threading.current_thread() is threading.main_thread():
        # Prefect's handler raises an exception that an event loop would log and carry on from.
        # Prefect puts the caller's handler back when the flow ends.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    return Publisher(root)


@contextmanager
def open_search(workspace: str | Path, *, labels: bool = False) -> Iterator[tuple[Search, Reporter]]:
    """Opens the workspace when it is free, and reports on it. `labels` is as in `Workspace.open`."""
    with (
        open_publisher(workspace) as publisher,
        open_when_free(Path(workspace), lambda free: free.open(labels=labels), RunLog()) as search,
        reporting(search, publisher) as reporter,
    ):
        yield search, reporter


@contextmanager
def reporting(search: Search, publisher: Publisher) -> Iterator[Reporter]:
    """Shows the search in the current flow run. Artifacts are updated at the end, even after a failure."""
    with ExitStack() as stack:
        stack.enter_context(search.observer.including(Progress(publisher, search)))
        if search.evaluator.cluster:
            from meta_harness.flows.cluster import spread

            stack.enter_context(spread(search.evaluator.cluster))
        reporter = Reporter(search, publisher)
        stack.push(lambda kind, *_: reporter.update() if issubclass(kind or Exception, Exception) else None)
        try:
            yield reporter
        except BudgetExhaustedError as error:
            announce_budget(search, error)
            raise


class SkippedError(Exception):
    """The run has nothing to do."""


@contextmanager
def locked(workspace: Workspace) -> Iterator[Workspace]:
    """For work that needs no open search, and still must not overlap one."""
    with writer_lock(workspace.layout, LOCK_WAIT_S):
        yield workspace


@contextmanager
def open_when_free(
    root: Path, opener: Callable[[Workspace], AbstractContextManager[T]], observer: Observer
) -> Iterator[T]:
    """Opens the workspace. A deployment's run waits for its writer, where any other raises BusyError."""
    context = FlowRunContext.get()
    assert context and context.flow_run
    flow_run, told = context.flow_run, False
    with ExitStack() as stack:
        while True:
            _skip_if_superseded(Layout(root), flow_run)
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
        _skip_if_superseded(Layout(root), flow_run)
        if flow_run.auto_scheduled:
            write_text(_last_start_file(Layout(root), flow_run), json.dumps({"started": time.time()}))
        yield opened


def _skip_if_superseded(layout: Layout, flow_run: FlowRun) -> None:
    """A scheduled run stands for all of its schedule that were due when it began. A retry always runs."""
    if flow_run.auto_scheduled and flow_run.run_count <= 1 and flow_run.expected_start_time:
        started = read_index(_last_start_file(layout, flow_run)).get("started", 0)
        if flow_run.expected_start_time.timestamp() <= started:
            raise SkippedError("Another run of this schedule has started since this one fell due.")


def _last_start_file(layout: Layout, flow_run: FlowRun) -> Path:
    return layout.store / f"schedule-{flow_run.deployment_id}.json"
