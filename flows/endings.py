"""How flow and task runs end: with a state that says why, and a traceback only for what nobody expected."""

import logging
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

from prefect import State, task
from prefect.cache_policies import NO_CACHE
from prefect.client.orchestration import get_client
from prefect.exceptions import Pause
from prefect.runtime import flow_run
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Completed, Crashed, Failed

from meta_harness.errors import BudgetExhaustedError, MetaHarnessError
from meta_harness.flows.embedded import flush_reports
from meta_harness.flows.status import RunStatus, is_in_run
from meta_harness.flows.up import running_api
from meta_harness.store.layout import Layout

P = ParamSpec("P")
T = TypeVar("T")

_WATCHED_AFTER_S = 15
_UI_POLL_S = 6


class RegressionError(MetaHarnessError):
    """The live harness scores less than it did."""


class SkippedError(Exception):
    """The run has nothing to do."""

    run_state = "finished"


class SignalError(Exception):
    """Stands in a run's state for a KeyboardInterrupt, which would end the event loop that raises it."""


_FAILURES = {
    BudgetExhaustedError: ("BudgetReached", "out of budget"),
    RegressionError: ("Regression", "finished"),
}


def final_state(work: Callable[[], object], status: RunStatus, *, deployed: bool) -> State[Any]:
    """Does a flow run's work. Prefect gives its caller the result, or the error, from the state."""
    if threading.current_thread() is threading.main_thread():
        # Prefect's handler raises an exception that an event loop would log and carry on from.
        # Prefect puts the caller's handler back when the flow ends.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    state: State[Any]
    with status.shown():
        try:
            result = work()
            state = Completed(message=status.finish("finished"), data=result)
        except SkippedError as reason:
            state = Completed(name="Skipped", message=status.finish("skipped", str(reason)))
        except MetaHarnessError as error:
            name, ending = _FAILURES.get(type(error), ("Failed", "failed"))
            state = Failed(name=name, message=status.finish(ending, str(error)), data=_explained(error))
        except KeyboardInterrupt:
            cause = _explained(SignalError())
            if not deployed or _was_asked_to_stop(status):
                return Cancelled(message=status.finish("cancelled"), data=cause)
            reason_text = "A signal stopped the run, and nobody had cancelled it. Finished work is kept."
            return Crashed(message=status.finish("interrupted", reason_text), data=cause)
        except Pause:
            status.note(status.finish("paused") + " Resume goes on with what is left of the budget.")
            raise
        except Exception as error:
            status.note(status.finish("failed", f"Unexpected {type(error).__name__}."))
            raise
        if deployed and status.age_s > _WATCHED_AFTER_S:
            status.note(state.message or "")
            _let_open_pages_read_the_log()
    return state


def _let_open_pages_read_the_log() -> None:
    """Prefect's UI stops reading a log when the run ends, and would never show its last lines."""
    with suppress(KeyboardInterrupt):
        flush_reports()
        time.sleep(_UI_POLL_S)


def _was_asked_to_stop(status: RunStatus) -> bool:
    """Prefect cancels with SIGTERM. So does `up` when it stops, but it sets no state first."""
    if running_api(Layout(status.workspace)) == get_current_settings().api.url:
        return True
    with suppress(Exception), get_client(sync_client=True) as client:
        state = client.read_flow_run(UUID(flow_run.id)).state
        return bool(state and (state.is_cancelling() or state.is_cancelled()))
    return False


def step(name: str, run_name: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Makes a function a task that is never cached, and that a cancel ends as Cancelled, not Crashed."""

    def decorate(body: Callable[P, T]) -> Callable[P, T]:
        @task(name=name, task_run_name=run_name, cache_policy=NO_CACHE, persist_result=False)
        @wraps(body)
        def run(*arguments: P.args, **options: P.kwargs) -> Any:
            try:
                return body(*arguments, **options)
            except MetaHarnessError as error:
                _explained(error)
                raise
            except KeyboardInterrupt:
                return Cancelled(message="Finished work is kept.")

        @wraps(body)
        def call(*arguments: P.args, **options: P.kwargs) -> Any:
            if isinstance(result := run(*arguments, **options), State):
                raise KeyboardInterrupt
            return result

        return call

    return decorate


def _explained(error: BaseException) -> BaseException:
    """Marks an error that the run's state explains."""
    vars(error)["explained_by_state"] = True
    return error


def _is_worth_logging(record: logging.LogRecord) -> bool:
    if record.exc_info and hasattr(record.exc_info[1], "explained_by_state"):
        return False
    # These would be a third of the log, and Prefect logs the second as an error.
    routine = ("Finished in state Completed", "Finished in state Cancelled")
    return not (record.name == "prefect.task_runs" and is_in_run() and str(record.msg).startswith(routine))


# Prefect logs a traceback for any error that ends a task, and again when a worker reads the flow's result.
for _name in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_name).addFilter(_is_worth_logging)
