"""Writes a whole reply as a stream, for a client that asked for one. `streams.py` does the reverse."""

from collections.abc import Iterator

from meta_harness.models.formats import Json, json_text


def as_stream(api: str, payload: Json, body: Json, sizes: Iterator[int]) -> str:
    """The server-sent events that add up to the payload, with its texts cut to these sizes."""
    if api == "chat":
        return _chat(payload, body, sizes)
    events = (_messages if api == "messages" else _responses)(payload, sizes)
    return "".join(f"event: {event['type']}\ndata: {json_text(event)}\n\n" for event in events)


def _chat(payload: Json, body: Json, sizes: Iterator[int]) -> str:
    common = _without(payload, "choices", "usage") | {"object": "chat.completion.chunk"}
    chunks: list[Json] = []
    for index, choice in enumerate(payload["choices"]):
        message = choice["message"]
        deltas = [{"role": message.get("role", "assistant")}, _without(message, "role", "tool_calls")]
        if (text := message.get("content")) and isinstance(text, str):
            deltas[1]["content"], *later = _cut(text, sizes)
            deltas += [{"content": piece} for piece in later]
        if calls := message.get("tool_calls"):
            deltas.append({"tool_calls": [call | {"index": number} for number, call in enumerate(calls)]})
        parts: list[Json] = [{"index": index, "delta": each, "finish_reason": None} for each in deltas]
        # Clients join the parts of a stream, so no field may be in two.
        parts[1] = _without(choice, "message") | parts[1]
        parts.append({"index": index, "delta": {}, "finish_reason": choice.get("finish_reason") or "stop"})
        chunks += [{"choices": [each]} for each in parts]
    if (body.get("stream_options") or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": payload.get("usage")})
    return "".join(f"data: {json_text(common | chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def _messages(payload: Json, sizes: Iterator[int]) -> Iterator[Json]:
    ending = {key: payload[key] for key in ("stop_reason", "stop_sequence", "stop_details") if key in payload}
    usage = payload.get("usage") or {"input_tokens": 0, "output_tokens": 0}
    begun: Json = {"content": [], "usage": usage | {"output_tokens": 0}, **dict.fromkeys(ending)}
    yield {"type": "message_start", "message": payload | begun}
    for index, block in enumerate(payload["content"]):
        empty, deltas = _block_deltas(block, sizes)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}


def _block_deltas(block: Json, sizes: Iterator[int]) -> tuple[Json, list[Json]]:
    """The fields that are empty when a block starts, and the deltas that fill them."""
    if block["type"] == "text":
        cited = [{"type": "citations_delta", "citation": each} for each in block.get("citations") or ()]
        empty: Json = {"text": "", "citations": []} if cited else {"text": ""}
        return empty, [*cited, *({"type": "text_delta", "text": each} for each in _cut(block["text"], sizes))]
    if block["type"] == "thinking":
        keys = ("thinking", "signature")
        return dict.fromkeys(keys, ""), [{"type": f"{key}_delta", key: block.get(key, "")} for key in keys]
    if block["type"].endswith("tool_use"):
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json_text(block["input"])}]
    return {}, []


def _responses(payload: Json, sizes: Iterator[int]) -> Iterator[Json]:
    begun: Json = {"response": payload | {"status": "in_progress", "output": [], "usage": None}}
    events: list[tuple[str, Json]] = [("created", begun), ("in_progress", begun)]
    for index, item in enumerate(payload["output"]):
        events += [(name, {"output_index": index, **fields}) for name, fields in _item_events(item, sizes)]
    events.append((payload.get("status") or "completed", {"response": payload}))
    for number, (name, fields) in enumerate(events):
        yield {"type": f"response.{name}", "sequence_number": number, **fields}


def _item_events(item: Json, sizes: Iterator[int]) -> Iterator[tuple[str, Json]]:
    named = {"item_id": item.get("id")}
    if item["type"] == "message":
        yield "output_item.added", {"item": item | {"status": "in_progress", "content": []}}
        for index, part in enumerate(item["content"]):
            kind, place = part["type"], named | {"content_index": index}
            key = "text" if kind == "output_text" else kind
            logged = place | {"logprobs": part.get("logprobs") or []}
            yield "content_part.added", place | {"part": part | {key: ""}}
            first, *later = _cut(part["text"], sizes) if key == "text" else [part.get(key)]
            yield f"{kind}.delta", logged | {"delta": first}
            yield from ((f"{kind}.delta", place | {"logprobs": [], "delta": piece}) for piece in later)
            yield f"{kind}.done", logged | {key: part.get(key)}
            yield "content_part.done", place | {"part": part}
    elif item["type"] == "function_call":
        arguments = item.get("arguments") or ""
        yield "output_item.added", {"item": item | {"status": "in_progress", "arguments": ""}}
        yield "function_call_arguments.delta", named | {"delta": arguments}
        yield "function_call_arguments.done", named | {"name": item["name"], "arguments": arguments}
    elif item["type"] == "reasoning":
        yield "output_item.added", {"item": item | {"summary": []}}
        for index, part in enumerate(item.get("summary") or ()):
            place = named | {"summary_index": index}
            yield "reasoning_summary_part.added", place | {"part": part | {"text": ""}}
            yield "reasoning_summary_text.delta", place | {"delta": part["text"]}
            yield "reasoning_summary_text.done", place | {"text": part["text"]}
            yield "reasoning_summary_part.done", place | {"part": part}
    else:
        yield "output_item.added", {"item": item}
    yield "output_item.done", {"item": item}


def _cut(text: str, sizes: Iterator[int]) -> list[str]:
    """One piece at least. When the sizes run out, the rest is the last."""
    pieces, start = [], 0
    while start < len(text):
        pieces.append(text[start : (start := start + next(sizes, len(text)))])
    return pieces or [text]


def _without(source: Json, *keys: str) -> Json:
    return {key: value for key, value in source.items() if key not in keys}
