"""What all flows share: their server, their status, and waiting for the workspace."""

import inspect
import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any, ParamSpec, TypeVar

from prefect import Flow, State, get_run_logger
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext, TaskRunContext
from pydantic import WithJsonSchema

from meta_harness.core.observer import Observer
from meta_harness.errors import BudgetExhaustedError, InputError
from meta_harness.evaluation.project import Project
from meta_harness.flows.embedded import prefect_server
from meta_harness.flows.endings import SignalError, SkippedError, final_state
from meta_harness.flows.events import announce
from meta_harness.flows.reporting import Reporter
from meta_harness.flows.status import RunStatus, run_status
from meta_harness.models.budget import Budget
from meta_harness.remote.sharing import is_address, shared
from meta_harness.search import Search
from meta_harness.store.files import read_index, write_text
from meta_harness.store.layout import LOCK_WAIT_S, BusyError, Layout, writer_lock
from meta_harness.store.remote.bucket import checked_address
from meta_harness.viewer.location import viewer_url
from meta_harness.workspace import Workspace

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")

# Optional parameters. If None had the type `null`, the form would open on that and show no box to fill in.
_EMPTY = {"title": "empty", "enum": [None]}
Count = Annotated[int | None, WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 0}, _EMPTY]})]
Name = Annotated[str | None, WithJsonSchema({"anyOf": [{"type": "string"}, _EMPTY]})]


class _WorkspaceFlow(Flow[P, T]):
    """Left alone, a flow that is called would use the active profile, or start a server with no password."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with ExitStack() as stack:
            # A subflow belongs on its parent's server.
            if not (FlowRunContext.get() or TaskRunContext.get()):
                _check(workspace := arguments[0] if arguments else options.get("workspace", ""))
                stack.enter_context(prefect_server(Layout(Path(workspace)))).result()
            try:
                result = super().__call__(*arguments, **options)
            except SignalError:
                raise KeyboardInterrupt from None
        if isinstance(result, State) and result.is_cancelled():
            raise KeyboardInterrupt
        return result

    def with_options(self, **options: Any) -> Flow[P, T]:
        copy = super().with_options(**options)
        copy.__class__ = type(self)
        return copy


def workspace_flow(body: Callable[P, T]) -> Flow[P, T]:
    """Makes a flow of a function whose first parameter is `workspace`, and gives it a `run_status`.

    The docstring's `Args` are the help of the form in Prefect's UI.
    """

    @wraps(body)
    def reported(*arguments: P.args, **options: P.kwargs) -> Any:
        def work() -> T:
            _check(_workspace_parameter())
            return body(*arguments, **options)

        run = _flow_run()
        deployed = bool(run.deployment_id and not run.parent_task_run_id)
        return final_state(work, RunStatus(Path(_workspace_parameter())), deployed=deployed)

    def run_name() -> str:
        """As `search tickets`. Whoever starts a deployment by hand names its run, and that name stays."""
        run = _flow_run()
        if run.deployment_id and not run.auto_scheduled:
            return run.name
        return f"{body.__name__} {Path(_workspace_parameter()).name}".strip()

    description = (inspect.getdoc(body) or "").partition("\n\nArgs:")[0]
    return _WorkspaceFlow(reported, flow_run_name=run_name, description=description)


def _flow_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context and context.flow_run
    return context.flow_run


def _workspace_parameter() -> str:
    context = FlowRunContext.get()
    assert context
    return str((context.parameters or {}).get("workspace") or "")


def announce_budget(budget: Budget, error: BudgetExhaustedError) -> None:
    scope, root = "iteration" if error.scope == "iteration" else "run", run_status().workspace
    announce("budget-reached", root, scope=scope, spent_usd=budget.spent_usd, message=str(error))


def _check(workspace: str | Path) -> None:
    if is_address(workspace):
        checked_address(str(workspace))
    # A worker runs a flow in a temporary folder, where a relative path means nothing.
    elif not Path(workspace).is_absolute():
        raise InputError(
            f"A flow needs `workspace` as an absolute path or as s3://BUCKET/PREFIX, and got "
            f"{str(workspace)!r}. For a deployment, set META_HARNESS_WORKSPACE to one and run "
            "`prefect deploy --all` again."
        )


@contextmanager
def open_search(workspace: str | Path, *, labels: bool = False) -> Iterator[tuple[Search, Reporter]]:
    """Opens the workspace when it is free, and reports on it. `labels` is as in `Workspace.open`.

    A flow run has one budget, however often it is paused or retried.
    """
    status = run_status()
    run_id = status.remembered("run-id", None)
    opener = partial(Workspace.open, command=status.flow_name, run_id=run_id, labels=labels)
    with open_when_free(workspace, opener, status) as search, reporting(search) as reporter:
        yield search, reporter


@contextmanager
def reporting(search: Search) -> Iterator[Reporter]:
    """Shows the search in the current flow run. Artifacts are updated at the end, however it ends."""
    with ExitStack() as stack:
        stack.enter_context(spending(search.project, search.budget))
        if search.evaluator.cluster:
            from meta_harness.flows.cluster import spread

            stack.enter_context(spread(search.evaluator.cluster))
        reporter = Reporter(search)
        stack.callback(reporter.update, last=True)
        yield reporter


@contextmanager
def spending(workspace: Project, budget: Budget) -> Iterator[None]:
    """Shows the spend and the way to the viewer, and announces a budget that is reached."""
    status = run_status()
    status.remembered("run-id", budget.run_id)
    status.stage("starting", 0, 0)
    status.watch(budget, workspace.config.budget)
    url = viewer_url(workspace)
    way = f"Viewer: {url}" if url else "For links to the viewer, run `serve` or set `[serve] url`."
    get_run_logger().info("Spent %s so far. %s", status.spend(), way)
    try:
        yield
    except BudgetExhaustedError as error:
        announce_budget(budget, error)
        raise


@contextmanager
def locked(workspace: Workspace) -> Iterator[Workspace]:
    """For work that needs no open search, and still must not overlap one."""
    with writer_lock(workspace.layout, LOCK_WAIT_S):
        yield workspace


@contextmanager
def open_when_free(
    where: str | Path, opener: Callable[[Workspace], AbstractContextManager[T]], observer: Observer
) -> Iterator[T]:
    """Opens the workspace, or a copy of a remote one, and shares what is done in it.

    A deployment's run waits for the writer and for the remote's lease, where any other raises BusyError.
    """
    flow_run, told = _flow_run(), False
    with ExitStack() as stack:

        def when_free(enter: Callable[[], U]) -> U:
            """Each attempt waits a moment, and reads the settings as they are by then."""
            nonlocal told
            while True:
                try:
                    return enter()
                except BusyError as error:
                    if not flow_run.deployment_id:
                        raise
                    if not told:
                        run_status().stage("waiting", 0, 0)
                        get_run_logger().info("The workspace is taken. Waiting for it. %s", error)
                    told = True
                    time.sleep(LOCK_WAIT_S)

        def open_unless_superseded() -> T:
            _skip_if_superseded(Layout(root), flow_run)
            return stack.enter_context(opener(Workspace(root, observer)))

        # Under the same name, a retry takes over the lease of the attempt that was killed.
        root = when_free(
            lambda: stack.enter_context(shared(where, observer, holder=f"Flow run {flow_run.id}"))
        )
        opened = when_free(open_unless_superseded)
        _skip_if_superseded(Layout(root), flow_run)
        if flow_run.auto_scheduled:
            write_text(_last_start_file(Layout(root), flow_run), json.dumps({"started": time.time()}))
        yield opened


def _skip_if_superseded(layout: Layout, flow_run: FlowRun) -> None:
    """Of the runs of a schedule that piled up, only the first does the work. A retry always runs."""
    if flow_run.auto_scheduled and flow_run.run_count <= 1 and flow_run.expected_start_time:
        started = read_index(_last_start_file(layout, flow_run)).get("started", 0)
        if flow_run.expected_start_time.timestamp() <= started:
            raise SkippedError("Another run of this schedule has started since this one fell due.")


def _last_start_file(layout: Layout, flow_run: FlowRun) -> Path:
    return layout.store / f"schedule-{flow_run.deployment_id}.json"
