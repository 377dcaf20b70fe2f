"""Asks the model what to do with a customer's message, and lets it look up the order."""

import os
import re
from pathlib import Path

from openai import BadRequestError, OpenAI
from openai.types.chat import ChatCompletionMessage

from support_agent import help_centre, tools

SHOP = "Copper Kettle"
ACTIONS = ("answer", "cancel", "return", "replace", "trace", "escalate")
MODEL = os.environ.get("SUPPORT_MODEL", "gpt-4.1-mini")
MAX_TURNS = 3
SYSTEM_PROMPT = (Path(__file__).parent / "prompts" / "system.md").read_text(encoding="utf-8")


def triage(message: str, client: OpenAI | None = None) -> str:
    """One of ACTIONS."""
    client = client or OpenAI()
    articles = "".join(f"Help article: {article}\n" for article in help_centre.search(message))
    messages = [
        {"role": "system", "content": SYSTEM_PROMPT.format(shop=SHOP)},
        {"role": "user", "content": f"{articles}Customer: {message}"},
    ]
    for _ in range(MAX_TURNS):
        reply = ask(client, messages)
        if not reply.tool_calls:
            return read_action(reply.content or "")
        messages.append(reply.model_dump(exclude_none=True))
        for call in reply.tool_calls:
            result = tools.run(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return "escalate"


def ask(client: OpenAI, messages: list[dict]) -> ChatCompletionMessage:
    request = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 48}
    try:
        response = client.chat.completions.create(**request, tools=tools.SCHEMAS)
    except BadRequestError as error:
        # Small local models take no tools, and must decide without them.
        if "tools" not in str(error):
            raise
        response = client.chat.completions.create(**request)
    return response.choices[0].message


def read_action(reply: str) -> str:
    """The first action that the reply names. A person takes whatever the model leaves unclear."""
    words = re.findall(r"[a-z]+", reply.lower())
    return next((word for word in words if word in ACTIONS), "escalate")
