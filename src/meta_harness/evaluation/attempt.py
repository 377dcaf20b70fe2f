"""The host's side of one trial: answers the harness's requests, and traces them."""

import time
import zlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

import orjson

from meta_harness.config.model import ModelConfig
from meta_harness.domains.base import Service
from meta_harness.errors import RequestError
from meta_harness.evaluation.run import Run
from meta_harness.models.base import ModelRequest
from meta_harness.models.gateway import Completion
from meta_harness.models.request import parse_request
from meta_harness.records import Grade, Outcome, Sample, SolveLimits, Step, Trial

Solver = Callable[[str, "TracedAttempt", int, SolveLimits | None], Awaitable[Outcome]]


class TracedAttempt:
    """Is the `Host` of a harness session and the `Attempt` of a domain."""

    def __init__(
        self, run: Run, candidate: str, sample: Sample, repeat: int, solver: Solver, shown: Callable[[], int]
    ) -> None:
        """`shown` counts the train rows that the harness has been given."""
        self.services: dict[str, Service] = {
            "model": self._model,
            "corpus": self._search,
            "embed": self._embed,
        }
        self._run = run
        self._candidate = candidate
        self._sample = sample
        self._repeat = repeat
        self._solver = solver
        self._shown = shown
        self._started_at = time.time()
        self._started = time.monotonic()
        self.steps: list[Step] = []
        self._kept = 0
        self._draws: dict[tuple[str, str], int] = {}
        self._opaque: dict[str, str] = {}
        self.services |= run.domain.services(self)

    async def solve(self, query: str, terms: SolveLimits | None = None) -> Outcome:
        self._kept = len(self.steps)
        # From the input alone: the sample's id is a digest of its label too.
        return await self._solver(query, self, zlib.crc32(query.encode()) + self._repeat, terms)

    def record(self, step: Step) -> None:
        self.steps.append(step)

    def restart(self) -> None:
        """Forgets a try that the sandbox is about to repeat."""
        del self.steps[self._kept :]
        self._draws.clear()

    async def call(self, service: str, arguments: dict[str, Any]) -> Any:
        if service not in self.services:
            raise RequestError(f"This domain has no `{service}`; it offers {', '.join(self.services)}.")
        return await self.services[service](arguments)

    async def consult(self, model: ModelConfig, arguments: dict[str, Any], *, fresh: bool = False) -> str:
        request = parse_request(arguments, model)
        self._run.calls_in_flight += 1
        try:
            completion = await self._run.gateway_to(model).complete(
                request, candidate=self._candidate, split=self._sample.split, fresh=fresh, role="judge"
            )
        finally:
            self._run.calls_in_flight -= 1
        # Without the system prompt, which says how to grade.
        self.record(_call_step("judge", _describe(request)[0], completion, {"model": model.name}))
        return completion.reply.text

    def finish(self, grade: Grade, known: Mapping[str, tuple[str, ...]]) -> Trial:
        """`known` gives the labels that a document's label stands for."""
        duration_s = time.monotonic() - self._started
        steps = list(self.steps)
        return Trial(
            self._sample, self._repeat, grade, steps, _retrieved(steps, known), self._started_at, duration_s
        )

    async def _search(self, arguments: dict[str, Any]) -> Any:
        return await self._run.corpus.search(self._sample.dataset, self._shown(), arguments, self.record)

    async def _embed(self, arguments: dict[str, Any]) -> Any:
        return await self._run.corpus.embed(arguments, self.record)

    async def _model(self, arguments: dict[str, Any]) -> dict[str, Any]:
        request = self._with_opaque(parse_request(arguments, self._run.config.model))
        prompt, options = _describe(request)
        # Asking the same again within a trial is a new draw, as voting needs.
        key = (prompt, repr(options))
        draw = self._draws[key] = self._draws.get(key, -1) + 1
        self._run.calls_in_flight += 1
        try:
            completion = await self._run.gateway.complete(
                request, repeat=self._repeat, draw=draw, candidate=self._candidate, split=self._sample.split
            )
        except RequestError as error:
            self.record(
                Step("model", prompt, detail=_json({**options, "error": str(error), "kind": error.kind}))
            )
            raise
        finally:
            self._run.calls_in_flight -= 1
        reply = completion.reply
        if reply.tool_calls:
            options["tool_calls"] = reply.tool_calls
            if reply.opaque:
                self._opaque[_json(reply.tool_calls)] = reply.opaque
        self.record(_call_step("model", prompt, completion, options))
        answer = {"text": reply.text, "stop_reason": reply.stop_reason, "tool_calls": reply.tool_calls}
        return {**answer, "opaque": reply.opaque} if reply.opaque else answer

    def _with_opaque(self, request: ModelRequest) -> ModelRequest:
        """Puts back what the provider needs with its tool calls, where the harness wrote the turn itself."""
        if not self._opaque:
            return request
        messages = tuple(
            message | {"opaque": opaque}
            if (opaque := self._opaque.get(_json(message.get("tool_calls"))))
            else message
            for message in request.messages
        )
        return replace(request, messages=messages)


def _call_step(kind: str, prompt: str, completion: Completion, detail: dict[str, Any]) -> Step:
    reply = completion.reply
    ending = {
        "stop_reason": reply.stop_reason,
        "stop_details": reply.stop_details,
        "thinking": reply.thinking,
    }
    detail = detail | {name: value for name, value in ending.items() if value}
    usage = reply.input_tokens, reply.output_tokens, completion.cost_usd
    return Step(kind, prompt, reply.text, completion.duration_s, *usage, completion.cached, _json(detail))


def _describe(request: ModelRequest) -> tuple[str, dict[str, Any]]:
    """A lone prompt as it is or a conversation as JSON, and the rest of the request."""
    messages = [{key: value for key, value in each.items() if key != "opaque"} for each in request.messages]
    prompt = messages[0]["content"] if len(messages) == 1 else _json(messages)
    options = {name: getattr(request, name) for name in ("system", "tools", "choices", "stop", "max_tokens")}
    return prompt, {name: value for name, value in options.items() if value}


def _retrieved(steps: list[Step], known: Mapping[str, tuple[str, ...]]) -> list[str] | None:
    labels: set[str] = set()
    for step in steps:
        if step.kind == "retrieve" and step.output:
            for label in {document["label"] for document in orjson.loads(step.output)} - {None, ""}:
                labels.update(known.get(label) or label.split("; "))
    return sorted(labels) or None


def _json(value: Any) -> str:
    return orjson.dumps(value).decode()
