from anthropic import Anthropic

client = Anthropic()
TOOLS = [{"name": "look_up", "input_schema": {"type": "object", "properties": {"key": {"type": "string"}}}}]


def create(stream, **request):
    if not stream:
        return client.beta.messages.create(**request, betas=["a-new-feature"])
    with client.messages.stream(**request) as events:
        return events.get_final_message()


def ask(model, text, stream):
    messages = [{"role": "user", "content": text}]
    assert client.messages.count_tokens(model=model, messages=messages).input_tokens
    while True:
        reply = create(
            stream, model=model, max_tokens=500, system="Be brief.", messages=messages, tools=TOOLS
        )
        assert reply.usage.input_tokens and reply.usage.output_tokens
        if reply.stop_reason != "tool_use":
            return reply.content[-1].text
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": f"found {block.input['key']}"}
            for block in reply.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


def run(text):
    [answer] = {ask(model.id, text, stream) for model in client.models.list() for stream in (False, True)}
    return answer
