"""A scripted model's payload as the events in which each API streams it, a word at a time."""

import json
import re


def words(text):
    return re.findall(r"\s*\S{1,8}|\s+", text or "")


def chat(payload, body):
    common = {key: payload[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    for choice in payload["choices"]:
        message = dict(choice["message"])
        text, calls = message.pop("content"), message.pop("tool_calls", ())
        deltas = [message | {"content": text and ""}, *({"content": word} for word in words(text))]
        for index, call in enumerate(calls):
            function = call["function"]
            parts = [call | {"function": function | {"arguments": ""}}]
            parts += [{"function": {"arguments": word}} for word in words(function["arguments"])]
            deltas += [{"tool_calls": [part | {"index": index}]} for part in parts]
        for delta in [*deltas, {}]:
            finish = None if delta else choice["finish_reason"]
            yield common | {"choices": [{"index": choice["index"], "delta": delta, "finish_reason": finish}]}
    if body.get("stream_options", {}).get("include_usage"):
        yield common | {"choices": [], "usage": payload["usage"]}
    yield "[DONE]"


def messages(payload, _):
    ending = {key: payload.get(key) for key in ("stop_reason", "stop_sequence")}
    usage = payload["usage"]
    begun = payload | dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 1}}
    yield {"type": "message_start", "message": begun}
    yield {"type": "ping"}
    for index, block in enumerate(payload["content"]):
        if block["type"] == "tool_use":
            empty = {"input": {}}
            deltas = [
                ("input_json", "partial_json", word) for word in ["", *words(json.dumps(block["input"]))]
            ]
        else:
            empty = {key: "" for key in ("text", "thinking", "signature") if key in block}
            deltas = [(key, key, word) for key in empty if key != "signature" for word in words(block[key])]
            deltas += [("signature", "signature", block["signature"])] if "signature" in block else []
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for kind, key, word in deltas:
            yield {
                "type": "content_block_delta",
                "index": index,
                "delta": {"type": f"{kind}_delta", key: word},
            }
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": usage["output_tokens"]}}
    yield {"type": "message_stop"}


def responses(payload, _):
    events = [("created", {"response": payload | {"status": "in_progress", "output": [], "usage": None}})]
    for index, item in enumerate(payload["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        empty = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item["type"], {})
        events.append(("output_item.added", {"output_index": index, "item": item | empty}))
        for word in words(item.get("arguments")):
            events.append(("function_call_arguments.delta", place | {"delta": word}))
        for number, part in enumerate(item["content"] if item["type"] == "message" else ()):
            within = place | {"content_index": number, "logprobs": []}
            events.append(("content_part.added", within | {"part": part | {"text": ""}}))
            events += [("output_text.delta", within | {"delta": word}) for word in words(part["text"])]
            events.append(("output_text.done", within | {"text": part["text"]}))
        events.append(("output_item.done", {"output_index": index, "item": item}))
    events.append((payload["status"], {"response": payload}))
    for number, (name, fields) in enumerate(events):
        yield {"type": f"response.{name}", "sequence_number": number, **fields}


def encode(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()


STREAMS = {"/v1/chat/completions": chat, "/v1/messages": messages, "/v1/responses": responses}
