"""Trains and runs an exported harness in the caller's own process."""

import json
import random
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from meta_harness.datasets.labels import clean, normalize
from meta_harness.errors import MetaHarnessError, RequestError
from meta_harness.harness.base import Example, connect
from meta_harness.harness.boot import run_source
from meta_harness.harness.model import RequestError as HarnessRequestError
from meta_harness.models.asking import answer_of
from meta_harness.models.base import ModelReply, ModelRequest
from meta_harness.models.thinking import split_thinking
from meta_harness.standalone.endpoint import Endpoint

# A harness finds its task on its base class, and its seed in `random`: both belong to the whole process.
_TURN = threading.RLock()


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
        self._missing: MetaHarnessError | None = None
        rows = [json.loads(line) for line in (folder / "train.jsonl").read_bytes().splitlines()]
        module = sys.modules["exported_harness"] = ModuleType("exported_harness")
        with self._turn(0):
            run_source((folder / "harness.py").read_text("utf-8-sig"), module)
            self._harness = module.Harness()
            online = self._task["online"] or self._harness.online
            self._shown = 0 if online else len(rows)
            for row in rows:
                prediction = self._guess(row["input"]) if online else None
                self._shown += bool(online)
                self._harness.learn(Example(row["input"], row["label"], tuple(row["labels"]), prediction))
            self._harness.freeze()

    def predict(self, text: str) -> dict[str, Any]:
        """The harness's result, with labels spelt as in the data."""
        text = clean(text)
        with self._turn(zlib.crc32(text.encode())):
            output = self._harness.solve(text)
        if not self._task["has_labels"]:
            return output if isinstance(output, dict) else {"answer": output}
        given = output["label"]
        labels = [given] if isinstance(given, str) else given
        spelt = sorted({self._spellings.get(normalize(label), label.strip()) for label in labels})
        return {**output, "label": spelt[0] if isinstance(given, str) else spelt}

    def request(self, service: str, /, **arguments: Any) -> Any:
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
        except MetaHarnessError as error:
            self._missing = error
            raise

    def log(self, name: str, value: Any) -> None:
        """There is no trace to add it to."""

    @contextmanager
    def _turn(self, seed: int) -> Iterator[None]:
        with _TURN:
            connect(self, self._task)
            state, self._missing = random.getstate(), None
            random.seed(seed)
            try:
                yield
            finally:
                random.setstate(state)
            # A harness that caught it would answer differently from the one that was tested.
            if self._missing:
                raise self._missing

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
