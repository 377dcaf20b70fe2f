"""The trials of Harbor jobs: each one's result, and its agent's ATIF files or else its logs."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from meta_harness.core.excerpt import join_ends
from meta_harness.errors import InputError
from meta_harness.inputs.atif.read import (
    Agent,
    Amount,
    AtifDocument,
    AtifStep,
    Count,
    Imported,
    Open,
    Row,
    canonical,
    outcome_of,
    read_bytes,
    read_document,
    read_json,
    to_rows,
)
from meta_harness.inputs.traces.chat import is_chat, read_chat

_MOST_LOGS = 20
_KEPT_BYTES = 2**17
_LOG_SUFFIXES = {".txt", ".log", ".out", ".err", ".json", ".jsonl", ".md", ".pane", ".traj"}
_FROM_LOGS = (
    "no ATIF trajectory. The agent's logs stand in for it, and may lack its messages, tool calls and usage"
)
_NO_LOGS = "no ATIF trajectory and no log of the agent, so what it did is missing"
# Agents keep their settings and sign-ins beside their logs.
_PRIVATE = re.compile(r"auth|credential|secret|token|config|settings", re.IGNORECASE)


class _Model(Open):
    name: str


class _Agent(Open):
    name: str
    version: str
    model_info: _Model | None = None


class _Usage(Open):
    n_input_tokens: Count | None = None
    n_output_tokens: Count | None = None
    cost_usd: Amount | None = None


class _VerifierResult(Open):
    rewards: dict[str, Amount] | None = None


class _Exception(Open):
    exception_type: str
    exception_message: str


class _StepResult(Open):
    step_name: str
    exception_info: _Exception | None = None


class _Result(Open):
    task_name: str
    agent_info: _Agent
    agent_result: _Usage | None = None
    verifier_result: _VerifierResult | None = None
    exception_info: _Exception | None = None
    step_results: list[_StepResult] | None = None
    reward_valid: bool = True

    @property
    def rewards(self) -> dict[str, float]:
        """Empty where Harbor distrusts them, as after an API error."""
        return (self.verifier_result.rewards if self.verifier_result and self.reward_valid else None) or {}

    @property
    def score(self) -> float | None:
        """`reward`, or else the mean, unless some of several are no fractions.

        Unlike a trial of our own, a lone reward may have any range: `--pass-at` says what passes.
        """
        values = [self.rewards["reward"]] if "reward" in self.rewards else list(self.rewards.values())
        is_usable = len(values) == 1 or (values and all(0 <= value <= 1 for value in values))
        return fmean(values) if is_usable else None

    @property
    def error(self) -> str | None:
        raised = [self.exception_info, *(step.exception_info for step in self.step_results or ())]
        return next((f"{each.exception_type}: {each.exception_message}" for each in raised if each), None)


def is_trial(folder: Path) -> bool:
    has_logs = any((folder / name).is_dir() for name in ("agent", "steps"))
    return (folder / "trial.log").is_file() or (has_logs and (folder / "result.json").is_file())


@dataclass(frozen=True)
class HarborTrial:
    imported: Imported
    rewards: dict[str, float]
    missing: str | None
    """What is not there, in words that follow "there is"."""


def read_trial(folder: Path) -> HarborTrial:
    """The verifier's output, which may quote tests, goes only to `detail`, which no proposer sees."""
    if not (folder / "result.json").exists():
        raise InputError(f"{folder} has no result.json. Import it again once the trial has ended.")
    result, content = read_json(folder / "result.json", _Result, "the result of a Harbor trial")
    order = {step.step_name: place for place, step in enumerate(result.step_results or ())}
    steps = sorted(folder.glob("steps/*/"), key=lambda step: (order.get(step.name, len(order)), step))
    agent = Agent(name=result.agent_info.name, version=result.agent_info.version)
    found = _Parts(folder, agent)
    for level in steps or [folder]:
        if not found.add_trajectories(level / "agent"):
            found.add_logs(level / "agent")
    if steps:
        found.add_trajectories(folder / "agent")
    if found.missing:
        found.add_log(folder / "exception.txt")
        found.add_log(folder / "trial.log")
    # Logs are no part of the id, so that they complete a trial which was imported without them.
    imported = to_rows(folder, found.documents, [content, *found.contents], _stated(result))
    outputs = (level / "verifier/test-stdout.txt" for level in [folder, *steps])
    own = {
        "rewards": result.rewards,
        "missing": found.missing,
        "files_left_out": found.left_out[:1000],
        "verifier_output": "".join(_text(file) for file in outputs if _is_own(file, folder)),
    }
    imported.row["detail"] = canonical(json.loads(imported.row["detail"]) | {"result.json": own}).decode()
    size = imported.size + len(imported.row["detail"]) + found.logs * _KEPT_BYTES
    return HarborTrial(replace(imported, size=size), result.rewards, found.missing)


class _Parts:
    """The files of one trial that make up its trajectory."""

    def __init__(self, trial: Path, agent: Agent) -> None:
        self._trial, self._agent = trial, agent
        self.documents: dict[str, AtifDocument] = {}
        self.contents: list[bytes] = []
        """Of the ATIF files."""
        self.logs = 0
        self.left_out: list[str] = []
        self.missing: str | None = None

    def add_trajectories(self, folder: Path) -> bool:
        files = sorted(folder.glob("trajectory*.json"), key=lambda file: (len(file.name), file.name))
        for file in files:
            self.documents[self._name(file)], content = read_document(file)
            self.contents.append(content)
        return bool(files)

    def add_logs(self, folder: Path) -> None:
        for file in _files(folder, self._trial):
            if self.logs < _MOST_LOGS and _is_log(file.relative_to(folder)) and self.add_log(file):
                self.logs += 1
            elif file.stat().st_size:
                self.left_out.append(self._name(file))
        self.missing = _FROM_LOGS if self.logs else _NO_LOGS

    def add_log(self, file: Path) -> bool:
        steps = _log_steps(file) if _is_own(file, self._trial) else []
        if steps:
            self.documents[self._name(file)] = AtifDocument.model_construct(agent=self._agent, steps=steps)
        return bool(steps)

    def _name(self, file: Path) -> str:
        return str(file.relative_to(self._trial)).encode(errors="replace").decode()


def _stated(result: _Result) -> Row:
    agent, usage = result.agent_info, result.agent_result or _Usage()
    return {
        "format": "harbor",
        "task": result.task_name,
        "agent": agent.name,
        "agent_version": agent.version,
        "model": agent.model_info.name if agent.model_info else None,
        "score": result.score,
        "outcome": None if result.score is None else outcome_of(result.score),
        "error": result.error,
        "input_tokens": usage.n_input_tokens,
        "output_tokens": usage.n_output_tokens,
        "cost_usd": usage.cost_usd,
    }


def _is_own(file: Path, trial: Path) -> bool:
    """The agent wrote these folders, so a link in them may lead to any file of this machine."""
    return file.is_file() and file.resolve() == trial.resolve() / file.relative_to(trial)


def _files(folder: Path, trial: Path) -> Iterator[Path]:
    """A folder's own files come before those of its folders."""
    for parent, folders, names in os.walk(folder):
        folders.sort()
        yield from (file for name in sorted(names) if _is_own(file := Path(parent, name), trial))


def _is_log(path: Path) -> bool:
    is_private = any(part.startswith(".") or _PRIVATE.search(part) for part in path.parts)
    return path.suffix.lower() in _LOG_SUFFIXES and not is_private and path.name.isprintable()


def _log_steps(file: Path) -> list[AtifStep]:
    """A chat's messages, or else one step with the file's text. None of an empty or binary file."""
    if file.suffix == ".json":
        with suppress(InputError, ValueError, RecursionError):
            if isinstance(record := json.loads(read_bytes(file)), dict) and is_chat(record):
                steps = read_chat(record, str(file), str(file)).steps
                return [AtifStep.model_validate_json(canonical(step)) for step in steps]
    text = _text(file)
    return [AtifStep(step_id=1, source="system", message=text)] if text.strip() and "\0" not in text else []


def _text(file: Path) -> str:
    """All of a short file, and both ends of a long one."""
    with file.open("rb") as stream:
        if (omitted := file.stat().st_size - _KEPT_BYTES) <= 0:
            return stream.read(_KEPT_BYTES).decode(errors="replace")
        head = stream.read(_KEPT_BYTES // 2)
        stream.seek(omitted, os.SEEK_CUR)
        return join_ends(head, omitted, stream.read(_KEPT_BYTES // 2))
