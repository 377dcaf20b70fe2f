"""Reads one trial of a Harbor job. What its verifier printed is left out: it may quote tests."""

from pathlib import Path
from typing import Any

from meta_harness.errors import InputError
from meta_harness.inputs.atif.document import Amount, Count, Open, read_document, read_json
from meta_harness.inputs.atif.rows import Imported, outcome_of, to_rows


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
    def score(self) -> float | None:
        """None where Harbor distrusts the reward, as after an API error, or has several and no total."""
        rewards = self.verifier_result.rewards if self.verifier_result and self.reward_valid else None
        if not rewards:
            return None
        return rewards.get("reward", next(iter(rewards.values())) if len(rewards) == 1 else None)

    @property
    def error(self) -> str | None:
        raised = [self.exception_info, *(step.exception_info for step in self.step_results or ())]
        return next((f"{each.exception_type}: {each.exception_message}" for each in raised if each), None)


def is_trial(folder: Path) -> bool:
    has_logs = any((folder / name).is_dir() for name in ("agent", "steps"))
    return (folder / "trial.log").is_file() or (has_logs and (folder / "result.json").is_file())


def read_trial(folder: Path) -> Imported:
    """With every trajectory file of its agent, or with no steps if that wrote none."""
    if not (folder / "result.json").exists():
        raise InputError(f"{folder} has no result.json. Import it again once the trial has ended.")
    result, content = read_json(folder / "result.json", _Result, "the result of a Harbor trial")
    order = {step.step_name: place for place, step in enumerate(result.step_results or ())}
    files = [*folder.glob("agent/trajectory*.json"), *folder.glob("steps/*/agent/trajectory*.json")]
    files.sort(
        key=lambda file: (order.get(file.parts[-3], len(order)), file.parent, len(file.name), file.name)
    )
    read = {str(file.relative_to(folder)): read_document(file) for file in files}
    agent, usage = result.agent_info, result.agent_result or _Usage()
    stated: dict[str, Any] = {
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
    documents = {name: document for name, (document, _) in read.items()}
    return to_rows(folder, documents, [content, *(each for _, each in read.values())], stated)
