import json

from openai import OpenAI

client = OpenAI()
TOOL = {
    "name": "look_up",
    "parameters": {
        "type": "object",
        "properties": {"key": {"type": "string"}},
        "required": ["key"],
        "additionalProperties": False,
    },
    "strict": True,
}


def complete(stream, **request):
    if not stream:
        return client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
        return events.get_final_completion()


def chat(model, text, stream):
    messages, tools = [{"role": "user", "content": text}], [{"type": "function", "function": TOOL}]
    while True:
        completion = complete(stream, model=model, messages=messages, tools=tools)
        assert completion.usage.total_tokens
        message = completion.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            found = f"found {json.loads(call.function.arguments)['key']}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": found})


def respond(stream, **request):
    if not stream:
        return client.responses.create(**request)
    with client.responses.stream(**request) as events:
        said = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert said == events.get_final_response().output_text
        return events.get_final_response()


def responses(model, text, stream):
    items = [{"role": "user", "content": text}]
    while True:
        response = respond(stream, model=model, input=items, tools=[{"type": "function", **TOOL}])
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        items += response.output
        for call in calls:
            found = f"found {json.loads(call.arguments)['key']}"
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": found})


def run(text):
    models = [model.id for model in client.models.list()]
    assert client.embeddings.create(model="chat", input=[text]).data[0].embedding == [len(text), 1]
    [answer] = {
        ask(model, text, stream) for ask in (chat, responses) for model in models for stream in (False, True)
    }
    return answer
