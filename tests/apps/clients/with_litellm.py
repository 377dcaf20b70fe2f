import json

import litellm

PARAMETERS = {"type": "object", "properties": {"key": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": PARAMETERS}}]
MODELS = ("openai/chat", "openai/messages", "anthropic/messages", "anthropic/chat")


def ask(model, text, stream):
    messages = [{"role": "user", "content": text}]
    while True:
        reply = litellm.completion(model=model, messages=messages, tools=TOOLS, stream=stream)
        message = (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            found = f"found {json.loads(call.function.arguments)['key']}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": found})


def run(text):
    [answer] = {ask(model, text, stream) for model in MODELS for stream in (False, True)}
    return answer
