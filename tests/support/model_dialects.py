"""The wire formats of the loopback model server. A token is four bytes."""

import base64
import json
import struct
from dataclasses import dataclass

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}
SIGNATURE = {"google": {"thought_signature": "signed"}}


class Rejection(Exception):
    """Its arguments are a status, a message and perhaps a code."""


@dataclass(frozen=True)
class Thinking:
    """A model that thinks before each answer, and wants that thinking back in a tool loop.

    `form` is how Chat Completions shows it: a field's name, `parts`, `hidden`, `signature` (on the tool
    call), `openai` (hidden, with a 400 at the limit and no tools), or a text with `{}` for inline thinking.
    Messages and Responses show it in their own way. With `optional`, Messages can turn it off.
    """

    form: str = "reasoning_content"
    text: str = "Okay, is it a refund?\nOr login? Perhaps \\boxed{41}, but wait.\n" * 5
    optional: bool = False


def think(thinking, stops, limit):
    """The thought as sent, the tokens left for the answer, and whether the reply ends inside the thought."""
    if not thinking:
        return "", limit, False
    thought, cut = generate(thinking.text, None, stops, limit)
    left = limit - tokens_in(thought)
    return thought, left, cut or thought != thinking.text or left < 1


def tokens_in(text):
    return max(1, -(-len(text.encode()) // 4))


def text_of(content):
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def require(condition, message):
    if not condition:
        raise Rejection(400, message)


def check_common(body, fields, limit):
    require(body.keys() <= fields, f"Unrecognized request argument: {sorted(body.keys() - fields)}")
    require(body.get("model") and body.get("messages"), "model and messages are required")
    require(limit is None or (type(limit) is int and limit >= 1), "the token limit must be at least 1")
    require(body.get("stream") or "stream_options" not in body, "stream_options: only with stream")


def check_schema(schema):
    require(schema.get("type") == "object", "the schema must be of type object")
    require(schema.get("additionalProperties") is False, "the schema must set additionalProperties to false")
    require(set(schema["required"]) == set(schema["properties"]), "the schema must require every property")


def generate(text, schema, stops, limit):
    """The text as sent, and whether it was cut off. Under an enum, a stray text becomes its first value."""
    if schema and not text.startswith("{"):
        [(name, rule)] = schema["properties"].items()
        text = json.dumps({name: text if text in rule["enum"] else rule["enum"][0]})
    for stop in stops or ():
        text = text.split(stop)[0]
    if limit and tokens_in(text) > limit:
        return text.encode()[: 4 * limit].decode(errors="ignore"), True
    return text, False


class Chat:
    FIELDS = {
        "model",
        "messages",
        "max_tokens",
        "max_completion_tokens",
        "temperature",
        "top_p",
        "seed",
        "stop",
    }
    FIELDS |= {
        "tools",
        "tool_choice",
        "response_format",
        "reasoning_effort",
        "service_tier",
        "stream",
        "stream_options",
        "logprobs",
    }

    @classmethod
    def read(cls, body, headers, thinking=None):
        if thinking:
            cls.check_thinking(body, thinking)
        check_common(body, cls.FIELDS, body.get("max_tokens", body.get("max_completion_tokens")))
        require(not {"max_tokens", "max_completion_tokens"} <= body.keys(), "set only one token limit")
        require(len(body.get("stop") or ()) <= 4, "stop: at most 4 sequences")
        require(0 <= body.get("temperature", 1) <= 2, "temperature must be between 0 and 2")
        for tool in body.get("tools", ()):
            require(
                tool.get("type") == "function" and "name" in tool.get("function", {}), "tools: invalid tool"
            )
        if schema := cls.schema(body):
            require("name" in body["response_format"]["json_schema"], "response_format needs a name")
            if body["response_format"]["json_schema"].get("strict"):
                check_schema(schema)
        unanswered = set()
        for message in body["messages"]:
            require(message["role"] in ("system", "developer", "user", "assistant", "tool"), "invalid role")
            if message["role"] == "tool":
                require(message.get("tool_call_id") in unanswered, "a tool message must follow its tool call")
                unanswered.remove(message["tool_call_id"])
                continue
            require(not unanswered, "tool calls must be followed by tool messages")
            require(message.get("tool_calls") != [], "tool_calls: empty array")
            for call in message.get("tool_calls", ()):
                require(isinstance(call["function"]["arguments"], str), "arguments must be a string")
                unanswered.add(call["id"])
        require(not unanswered, "tool calls must be followed by tool messages")
        contents = (message.get("content") or "" for message in body["messages"])
        return "\n\n".join(each if isinstance(each, str) else each[-1]["text"] for each in contents)

    @staticmethod
    def check_thinking(body, thinking):
        if thinking.form == "openai":
            require("tools" not in body, "To use function tools, use /v1/responses.")
        for message in (message for message in body["messages"] if message.get("tool_calls")):
            if thinking.form == "signature":
                require(
                    message["tool_calls"][0].get("extra_content") == SIGNATURE, "missing a thought_signature"
                )
            elif thinking.form.startswith("reasoning"):
                require(message.get(thinking.form) == thinking.text, f"{thinking.form} must be passed back")
            else:
                require(json.dumps(thinking.text)[1:-1] in json.dumps(message["content"]), "missing thinking")

    @staticmethod
    def schema(body):
        return body.get("response_format", {}).get("json_schema", {}).get("schema")

    @classmethod
    def respond(cls, body, prompt, answer, thinking=None):
        limit, form = body.get("max_tokens", body.get("max_completion_tokens")), thinking and thinking.form
        inline = bool(form) and "{}" in form
        if inline and isinstance(answer, str):
            answer = form.replace("{}", thinking.text) + generate(answer, cls.schema(body), None, None)[0]
        stops = () if form in ("hidden", "signature", "openai") else body.get("stop")
        thought, left, unfinished = think(None if inline else thinking, stops, limit)
        if unfinished:
            require(form != "openai", "Could not finish the message: model output limit was reached.")
            text, message, finish = "", {"content": None}, "length" if left < 1 else "stop"
        elif isinstance(answer, str):
            text, cut = generate(answer, None if inline else cls.schema(body), body.get("stop"), left)
            message, finish = {"content": text}, "length" if cut else "stop"
        else:
            calls = [
                {
                    "id": f"call_{len(body['messages'])}_{index}",
                    "type": "function",
                    "function": {"name": call["name"], "arguments": json.dumps(call["arguments"])},
                }
                for index, call in enumerate(answer)
            ]
            text, message, finish = json.dumps(answer), {"content": None, "tool_calls": calls}, "tool_calls"
            if form == "signature":
                calls[0]["extra_content"] = SIGNATURE
            elif inline:
                message["content"] = form.replace("{}", thinking.text)
        if form == "parts":
            said = {"type": "text", "text": message["content"] or ""}
            message["content"] = [{"type": "thinking", "thinking": [{"type": "text", "text": thought}]}, said]
        elif thought and form.startswith("reasoning"):
            message[form] = thought
        read, written = tokens_in(prompt), tokens_in(thought + text)
        return {
            "id": "chatcmpl-0",
            "object": "chat.completion",
            "created": 0,
            "model": body["model"],
            "choices": [{"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }

    @staticmethod
    def overflow(tokens, window):
        message = f"Your input of {tokens} tokens exceeds the context window of this model, {window} tokens."
        return Rejection(400, message, "context_length_exceeded")

    @staticmethod
    def error(fault):
        kind = ERROR_TYPES.get(fault.status, "server_error")
        return {"error": {"message": fault.message, "type": kind, "param": None, "code": fault.code}}


class Messages:
    FIELDS = {
        "model",
        "messages",
        "max_tokens",
        "system",
        "stop_sequences",
        "tools",
        "tool_choice",
        "thinking",
    }
    FIELDS |= {
        "output_config",
        "metadata",
        "cache_control",
        "service_tier",
        "speed",
        "inference_geo",
        "stream",
    }

    @classmethod
    def read(cls, body, headers, thinking=None):
        if thinking and not thinking.optional:
            advice = '"thinking.type.disabled" is not supported for this model. Use "thinking.type.adaptive".'
            require(body.get("thinking") != {"type": "disabled"}, advice)
        require("anthropic-version" in headers, "anthropic-version: header is required")
        check_common(body, cls.FIELDS, body.get("max_tokens", 0))
        require(
            body["messages"][-1]["role"] == "user", "This model does not support assistant message prefill."
        )
        require(
            all(map(str.strip, body.get("stop_sequences", ()))), "stop_sequences: must contain non-whitespace"
        )
        for tool in body.get("tools", ()):
            require(tool.get("input_schema", {}).get("type") == "object", "tools: input_schema is required")
        if schema := cls.schema(body):
            check_schema(schema)
        texts, asked = [text_of(body["system"])] if "system" in body else [], set()
        for message in body["messages"]:
            require(message["role"] in ("user", "assistant"), "messages: unexpected role")
            require(message.keys() == {"role", "content"}, "messages: extra inputs are not permitted")
            blocks = message["content"]
            blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
            answered = {block["tool_use_id"] for block in blocks if block["type"] == "tool_result"}
            require(answered == asked, "each tool_use needs a tool_result in the next message")
            asked = {block["id"] for block in blocks if block["type"] == "tool_use"}
            if asked and thinking and body.get("thinking") != {"type": "disabled"}:
                require(blocks[0].get("signature") == "signed", "Expected `thinking`, but found `tool_use`")
            for block in blocks:
                require(block.get("text", "x").strip(), "text content blocks must be non-empty")
                texts.append(block.get("text", text_of(block.get("content", ""))))
        return "\n\n".join(texts)

    @staticmethod
    def schema(body):
        return body.get("output_config", {}).get("format", {}).get("schema")

    @classmethod
    def respond(cls, body, prompt, answer, thinking=None):
        mode = body.get("thinking", {})
        thought, left, unfinished = think(mode.get("type") != "disabled" and thinking, (), body["max_tokens"])
        shown = thought if mode.get("display") == "summarized" else ""
        thoughts = [{"type": "thinking", "thinking": shown, "signature": "signed"}] if thought else []
        if unfinished:
            text, content, stop_reason = "", [], "max_tokens"
        elif isinstance(answer, str):
            text, cut = generate(answer, cls.schema(body), body.get("stop_sequences"), left)
            content, stop_reason = [{"type": "text", "text": text}], "max_tokens" if cut else "end_turn"
        else:
            text, stop_reason, turn = json.dumps(answer), "tool_use", len(body["messages"])
            content = [
                {
                    "type": "tool_use",
                    "id": f"toolu_{turn}_{index}",
                    "name": call["name"],
                    "input": call["arguments"],
                }
                for index, call in enumerate(answer)
            ]
        return {
            "id": "msg_0",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": thoughts + content,
            "stop_reason": stop_reason,
            "stop_sequence": None,
            "usage": {"input_tokens": tokens_in(prompt), "output_tokens": tokens_in(thought + text)},
        }

    @staticmethod
    def overflow(tokens, window):
        return Rejection(400, f"prompt is too long: {tokens} tokens > {window} maximum")

    @staticmethod
    def error(fault):
        kind = ERROR_TYPES.get(fault.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": fault.message}}


class Responses(Chat):
    FIELDS = {"model", "input", "instructions", "max_output_tokens", "store", "include", "temperature"}
    FIELDS |= {"tools", "tool_choice", "text", "reasoning", "stream"}

    @classmethod
    def read(cls, body, headers, thinking=None):
        require(body.keys() <= cls.FIELDS, f"Unknown parameter: {sorted(body.keys() - cls.FIELDS)}")
        require(body["max_output_tokens"] >= 16, "max_output_tokens: expected a value >= 16")
        require(not (thinking and "temperature" in body), "Unsupported parameter: 'temperature'")
        for tool in body.get("tools", ()):
            require(tool.keys() >= {"type", "name", "parameters", "strict"}, "tools: invalid tool")
        texts, unanswered, previous = [body["instructions"]] if "instructions" in body else [], set(), None
        for item in [{"content": body["input"]}] if isinstance(body["input"], str) else body["input"]:
            kind = item.get("type", "message")
            if kind == "reasoning":
                require(
                    item.get("encrypted_content") == "sealed", "Items are not persisted when `store` is false"
                )
            elif kind == "function_call":
                require(not thinking or previous in ("reasoning", kind), "missing its 'reasoning' item")
                unanswered.add(item["call_id"])
            elif kind == "function_call_output":
                require(item["call_id"] in unanswered, "No tool call found for function call output")
                unanswered.remove(item["call_id"])
                texts.append(item["output"])
            else:
                texts.append(text_of(item["content"]))
            previous = kind
        require(not unanswered, "No tool output found for function call")
        return "\n\n".join(texts)

    @classmethod
    def respond(cls, body, prompt, answer, thinking=None):
        thought, left, cut = think(thinking, (), body["max_output_tokens"])
        reasoning = {"type": "reasoning", "id": "rs_0", "summary": [], "encrypted_content": "sealed"}
        text, output = "", [reasoning] if thought else []
        if not cut and isinstance(answer, str):
            text, cut = generate(answer, body.get("text", {}).get("format", {}).get("schema"), (), left)
            content = [{"type": "output_text", "text": text, "annotations": []}]
            output.append({"type": "message", "id": "msg_0", "status": "completed", "content": content})
        elif not cut:
            text = json.dumps(answer)
            for index, call in enumerate(answer):
                call_id, arguments = f"call_{len(body['input'])}_{index}", json.dumps(call["arguments"])
                ids = {"id": f"fc_{call_id}", "call_id": call_id}
                output.append({"type": "function_call", **ids, **call, "arguments": arguments})
        return {
            "id": f"resp_{len(prompt)}",
            "object": "response",
            "created_at": 1,
            "model": body["model"],
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "error": None,
            "output": output,
            "usage": {
                "input_tokens": tokens_in(prompt),
                "output_tokens": tokens_in(thought + text),
                "output_tokens_details": {"reasoning_tokens": len(thought) // 4},
            },
        }


class Embeddings(Chat):
    """A text's vector is its length, then 1."""

    @classmethod
    def read(cls, body, headers, thinking=None):
        return "".join(body["input"])

    @classmethod
    def respond(cls, body, prompt, answer, thinking=None):
        vectors = [[len(text), 1] for text in ([prompt] if isinstance(body["input"], str) else body["input"])]
        if body.get("encoding_format") == "base64":
            vectors = [base64.b64encode(struct.pack("<2f", *vector)).decode() for vector in vectors]
        data = [{"object": "embedding", "index": n, "embedding": vector} for n, vector in enumerate(vectors)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), tokens_in(prompt))
        return {"object": "list", "model": body["model"], "data": data, "usage": usage}


class TokenCount(Messages):
    @classmethod
    def read(cls, body, headers, thinking=None):
        require("max_tokens" not in body, "max_tokens: extra inputs are not permitted")
        return super().read(body | {"max_tokens": 1}, headers)

    @classmethod
    def respond(cls, body, prompt, answer, thinking=None):
        return {"input_tokens": tokens_in(prompt)}


DIALECTS = {
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": TokenCount,
    "/v1/responses": Responses,
    "/v1/embeddings": Embeddings,
}
