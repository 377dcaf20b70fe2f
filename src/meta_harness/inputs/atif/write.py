"""Turns a stored trial into an ATIF 1.8 trajectory.

The store keeps each model call with its whole conversation; ATIF tells each message once.
"""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any

import orjson

Json = dict[str, Any]

SCHEMA_VERSION = "ATIF-v1.8"
_TOLD_ELSEWHERE = {"candidate", "version", "input", "input_tokens", "output_tokens", "cost_usd", "trial_id"}


def to_atif(trial: Json, steps: Iterable[Json], model_name: str) -> Json:
    """`trial` is a row of the query `export_trials`, and `steps` are its rows of `export_steps`."""
    dialogue = _Dialogue(trial["input"])
    events = []
    for step in steps:
        if step["kind"] == "model":
            dialogue.model_call(step)
        elif step["kind"] == "shell":
            dialogue.shell_command(step)
        else:
            # The model never saw these, so a reader must not take them for messages.
            event = {name: step[name] for name in ("kind", "input", "output", "duration_s")}
            events.append({"after_step_id": len(dialogue.steps), **event, "detail": _detail(step)})
    agent = {"name": trial["candidate"], "version": trial["version"], "model_name": model_name}
    if dialogue.tools:
        agent["tool_definitions"] = [
            {"type": "function", "function": tool} for tool in dialogue.tools.values()
        ]
    return {
        "schema_version": SCHEMA_VERSION,
        "session_id": trial["trial_id"],
        "agent": agent,
        "steps": dialogue.steps,
        "final_metrics": {
            "total_prompt_tokens": trial["input_tokens"],
            "total_completion_tokens": trial["output_tokens"],
            "total_cost_usd": trial["cost_usd"],
            "total_steps": len(dialogue.steps),
        },
        "extra": {**{name: trial[name] for name in trial if name not in _TOLD_ELSEWHERE}, "events": events},
    }


class _Dialogue:
    """The ATIF steps so far. They open with the sample's input, so that no trajectory is empty."""

    def __init__(self, task: str) -> None:
        self.steps: list[Json] = []
        self.tools: dict[str, Json] = {}
        self._context: list[Json] = []
        self._callers: dict[str, Json] = {}
        self._unrun: list[Json] = []
        self._add("user", task, extra={"kind": "task"})

    def model_call(self, step: Json) -> None:
        detail = _detail(step)
        system = detail.pop("system", None)
        self.tools |= {tool["name"]: tool for tool in detail.pop("tools", ())}
        self._catch_up(
            [*([{"role": "system", "content": system}] if system else []), *_messages(step["input"])]
        )
        reply = {
            "role": "assistant",
            "content": step["output"] or "",
            "tool_calls": detail.pop("tool_calls", []),
        }
        self._unrun = list(reply["tool_calls"])
        thinking = {"reasoning_content": detail.pop("thinking")} if "thinking" in detail else {}
        extra = {**detail, "cached": step["cached"], "duration_s": step["duration_s"]}
        if "error" in detail:
            self._add("agent", "", extra=extra)
            return
        metrics = {
            "prompt_tokens": step["input_tokens"],
            "completion_tokens": step["output_tokens"],
            "cost_usd": step["cost_usd"],
        }
        self._add_reply(reply, metrics=metrics, llm_call_count=1, extra=extra, **thinking)
        self._context.append(reply)

    def shell_command(self, step: Json) -> None:
        """Answers the tool call that asked for this command, or else records it as the harness's own step."""
        command = step["input"] or ""
        call = next((call for call in self._unrun if command in call["arguments"].values()), None)
        if call:
            self._unrun.remove(call)
        else:
            call = {"id": f"shell-{step['step']}", "name": "shell", "arguments": {"command": command}}
            self._add_reply({"content": "", "tool_calls": [call]}, llm_call_count=0)
        extra = {**_detail(step), "duration_s": step["duration_s"]}
        self._result(call["id"]).update(content=step["output"] or "", extra=extra)

    def _catch_up(self, messages: list[Json]) -> None:
        """Adds the messages of a request that are new since the previous call."""
        kept = len(list(takewhile(bool, map(_same, messages, self._context))))
        if len(self.steps) == 1 and {"role": "user", "content": self.steps[0]["message"]} in messages:
            self.steps.clear()  # The request already holds the input.
        if kept < len(self._context):
            self._add("system", "", extra={"kind": "new_context", "kept_messages": kept})
        for message in messages[kept:]:
            if message["role"] == "assistant":
                self._add_reply(message, is_copied_context=True)
            elif message["role"] == "tool":
                self._tool_message(message)
            else:
                self._add(message["role"], message["content"])
        self._context = messages

    def _tool_message(self, message: Json) -> None:
        """The observation is what the model was shown, which may differ from what the tool gave."""
        if message["tool_call_id"] not in self._callers:
            # The harness rewrote a result that an earlier call had seen. Both versions are history.
            self._add("system", "", observation={"results": [{"content": message["content"]}]})
            return
        result = self._result(message["tool_call_id"])
        if result.get("content", message["content"]) != message["content"]:
            result["extra"]["output"] = result["content"]
        result["content"] = message["content"]
        del self._callers[message["tool_call_id"]]

    def _result(self, call_id: str) -> Json:
        results: list[Json] = self._callers[call_id].setdefault("observation", {"results": []})["results"]
        result = next((result for result in results if result["source_call_id"] == call_id), None)
        if result is None:
            results.append(result := {"source_call_id": call_id})
        return result

    def _add_reply(self, message: Json, **fields: Any) -> None:
        step = self._add("agent", message["content"], **fields)
        for call in message.get("tool_calls", ()):
            step.setdefault("tool_calls", []).append(
                {"tool_call_id": call["id"], "function_name": call["name"], "arguments": call["arguments"]}
            )
            self._callers[call["id"]] = step

    def _add(self, source: str, message: str, **fields: Any) -> Json:
        self.steps.append({"step_id": len(self.steps) + 1, "source": source, "message": message, **fields})
        return self.steps[-1]


def _same(first: Json, second: Json) -> bool:
    keys = ("role", "content", "tool_call_id", "tool_calls")
    return all((first.get(key) or None) == (second.get(key) or None) for key in keys)


def _messages(prompt: str | None) -> list[Json]:
    """A conversation is stored as a JSON list of several messages; anything else is a lone prompt."""
    value = _parse(prompt)
    if isinstance(value, list) and len(value) > 1 and all(map(_is_message, value)):
        return value
    return [{"role": "user", "content": prompt or ""}]


def _is_message(value: Any) -> bool:
    match value:
        case {"role": "assistant", "content": str(), "tool_calls": calls}:
            return isinstance(calls, list) and all(map(_is_call, calls))
        case {"role": "user" | "assistant", "content": str()}:
            return True
        case {"role": "tool", "content": str(), "tool_call_id": str()}:
            return True
    return False


def _is_call(value: Any) -> bool:
    match value:
        case {"id": str(), "name": str(), "arguments": dict()}:
            return True
    return False


def _detail(step: Json) -> Json:
    value = _parse(step["detail"])
    return value if isinstance(value, dict) else {"text": step["detail"]} if step["detail"] else {}


def _parse(text: str | None) -> Any:
    try:
        return orjson.loads(text or "")
    except orjson.JSONDecodeError:
        return None
