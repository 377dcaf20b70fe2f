"""Asks a chat endpoint for one of a list of texts. Standard library only, since exports carry it."""

import json
import re
from contextlib import suppress
from typing import Any

from meta_harness.models.base import ModelRequest

ABOUT_SCHEMA = re.compile(
    r"response_format|output_config|output format|schema|structured|grammar", re.IGNORECASE
)
"""Found in an endpoint's complaint if it may take the request with the choices not enforced."""


def choice_schema(choices: tuple[str, ...]) -> dict[str, Any]:
    """Endpoints want an object at the top of a schema, so the enum is wrapped in one."""
    return {
        "type": "object",
        "properties": {"choice": {"type": "string", "enum": choices}},
        "required": ["choice"],
        "additionalProperties": False,
    }


def system_prompt(request: ModelRequest) -> str | None:
    """The request's system prompt and, with choices, an instruction.

    Some servers enforce a schema without showing it, and some ignore it, so the prompt says it too.
    """
    if not request.choices:
        return request.system
    instruction = 'Reply only with JSON of the form {"choice": "..."}.'
    shown = "\n".join([request.system or "", *(message["content"] for message in request.messages)])
    # The product bounds the search; past it, listing the choices is cheaper than looking for them.
    if len(shown) * len(request.choices) > 10**8 or not all(choice in shown for choice in request.choices):
        listed = json.dumps(request.choices, ensure_ascii=False, separators=(",", ":"))
        instruction += f" The choice is one of {listed}."
    return f"{request.system}\n\n{instruction}" if request.system else instruction


def read_choice(text: str, choices: tuple[str, ...]) -> str:
    """The choice that the reply states. Any other answer is left as it is: a guess would alter scores."""
    if text in choices:
        return text
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        stated = json.loads(text.strip().removeprefix("```json").strip("`"))["choice"]
        # Encoding it refuses half a surrogate pair, which JSON can spell but no text can hold.
        text = stated.encode().decode() if isinstance(stated, str) else text
    if text in choices:
        return text
    wanted = text.strip().strip('"').casefold()
    matches = [choice for choice in choices if choice.casefold() == wanted]
    return matches[0] if len(matches) == 1 else text
