"""Trains an exported harness, has it predict, and answers its requests."""

import json
import threading
import zlib
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from meta_harness.errors import MetaHarnessError, RequestError
from meta_harness.harness.base import Example
from meta_harness.harness.labels import clean, normalize, read_label
from meta_harness.harness.model import RequestError as HarnessRequestError
from meta_harness.models.base import ModelReply, ModelRequest
from meta_harness.models.thinking import answer_of, split_thinking
from meta_harness.standalone.endpoint import Endpoint
from meta_harness.standalone.process import HarnessProcess


class Standalone:
    """Makes one prediction at a time.

    Where meta-harness is installed, the exports of earlier releases import this class too.
    """

    def __init__(
        self, folder: Path, model: Callable[[str], str] | None, services: Mapping[str, Callable[..., Any]]
    ) -> None:
        self._folder, self._model, self._services = folder, model, services
        self._task = json.loads((folder / "task.json").read_bytes())
        self._spellings = {normalize(label): label for label in self._task["labels"]}
        self._shown = 0
        self._turn, self._process = threading.Lock(), HarnessProcess()
        rows = [json.loads(line) for line in (folder / "train.jsonl").read_bytes().splitlines()]
        source = (folder / "harness.py").read_text("utf-8-sig")
        online = self._call("load", source, self._task) or self._task["online"]
        self._shown = 0 if online else len(rows)
        for row in rows:
            prediction = self._guess(row["input"]) if online else None
            self._shown += bool(online)
            self._call("learn", Example(row["input"], row["label"], tuple(row["labels"]), prediction))
        self._call("freeze")

    def predict(self, text: str) -> dict[str, Any]:
        """The harness's result, with labels spelt as in the data."""
        text = clean(text)
        output = self._call("solve", text, zlib.crc32(text.encode()))
        if not self._task["has_labels"]:
            return output if isinstance(output, dict) else {"answer": output}
        given = output["label"]
        labels = [given] if isinstance(given, str) else given
        spelt = sorted(
            {self._spellings.get(read_label(label, self._spellings), label.strip()) for label in labels}
        )
        return {**output, "label": spelt[0] if isinstance(given, str) else spelt}

    def _call(self, job: str, *arguments: Any) -> Any:
        with self._turn:
            return self._process.call(self._answer, job, *arguments)

    def _answer(self, service: str, /, **arguments: Any) -> Any:
        try:
            if service in self._services:
                return self._services[service](**arguments)
            if service == "model":
                return self._complete(arguments)
            if service in ("corpus", "embed") and self._installed:
                return self._installed.answer(service, arguments, self._shown)
            other = "Install meta-harness, or pass" if service in ("corpus", "embed") else "Pass"
            raise MetaHarnessError(
                f"This harness needs `{service}`, which is not exported. "
                f"{other} `load(services={{{service!r}: your_function}})`."
            )
        except RequestError as error:
            raise HarnessRequestError(str(error), error.kind) from None

    def _guess(self, text: str) -> str | None:
        """What an online harness is told that it predicted."""
        try:
            output = self.predict(text)
        except MetaHarnessError:
            raise
        except Exception:
            return None
        answer = output["label"] if self._task["has_labels"] else output.get("answer", output)
        if self._task["has_labels"] and isinstance(answer, list):
            return "; ".join(answer)
        return (
            answer
            if isinstance(answer, str)
            else json.dumps(answer, ensure_ascii=False, separators=(",", ":"))
        )

    def _complete(self, arguments: dict[str, Any]) -> dict[str, Any]:
        request = _request(arguments, self._task["model"]["max_tokens"])
        if not self._model:
            reply = self._endpoint.ask(request)
        elif request.tools:
            raise MetaHarnessError(
                "This harness has the model call tools. Pass `load(services={'model': …})`."
            )
        else:
            texts = [request.system, *(message["content"] for message in request.messages)]
            reply = ModelReply(self._model("\n\n".join(filter(None, texts))), 0, 0)
            reply = answer_of(split_thinking(reply, request), request)
        return {
            "text": reply.text,
            "stop_reason": reply.stop_reason,
            "tool_calls": list(reply.tool_calls),
            "opaque": reply.opaque,
        }

    @cached_property
    def _endpoint(self) -> Endpoint:
        return Endpoint(self._task["model"])

    @cached_property
    def _installed(self) -> Any:
        try:
            from meta_harness.standalone.installed import Installed
        except ImportError:
            return None
        return Installed(self._folder, self._task)


def _request(arguments: dict[str, Any], limit: int) -> ModelRequest:
    choices = tuple(dict.fromkeys(arguments["choices"] or ()))
    messages, system = tuple(arguments["messages"]), arguments["system"]
    if system is None and messages[0]["role"] == "system":
        system, messages = messages[0]["content"], messages[1:]
    tools = tuple(
        {"description": "", **tool, "parameters": {"type": "object", **tool.get("parameters", {})}}
        for tool in arguments["tools"] or ()
    )
    # A choice that is cut off is no answer.
    tokens = max(limit, 1024) if choices else min(arguments["max_tokens"] or limit, limit)
    return ModelRequest(
        messages, tokens, system, tools, choices, () if choices else tuple(arguments["stop"] or ())
    )
