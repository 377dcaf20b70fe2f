"""What all flows share: their server, their hold on the workspace, and names for endings."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

from prefect import Flow
from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext, TaskRunContext
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelled, Completed, Failed

from meta_harness.errors import BudgetExhaustedError, InputError, MetaHarnessError
from meta_harness.flows.embedded import prefect_server
from meta_harness.flows.locking import SkippedError, take_turn
from meta_harness.flows.publisher import Publisher, announce
from meta_harness.flows.reporter import Progress, Reporter, RunLog
from meta_harness.search import Search
from meta_harness.store.layout import Layout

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
        _with_named_endings(body),
        flow_run_name=lambda: f"{verb} {Path(flow_run.parameters.get('workspace') or '').name}".strip(),
    )


def _with_named_endings(body: Callable[P, T]) -> Callable[P, T]:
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
        take_turn(Path(workspace), lambda free: free.open(labels=labels), RunLog()) as search,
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

            stack.enter_context(spread(search.loop, search.evaluator.cluster))
        reporter = Reporter(search, publisher)
        stack.push(lambda kind, *_: reporter.update() if issubclass(kind or Exception, Exception) else None)
        try:
            yield reporter
        except BudgetExhaustedError as error:
            announce_budget(search, error)
            raise
