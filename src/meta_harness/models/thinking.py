"""Separates a model's thinking from its answer. Standard library only, since exports carry it."""

import re
from dataclasses import replace

from meta_harness.models.base import ModelReply, ModelRequest

_MARKERS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("<reasoning>", "</reasoning>"),
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
    # The pair above, from a server that leaves out special tokens.
    ("assistantanalysis", "assistantfinal"),
    ("Here is my thought process:", "Here is my response:"),
)
_ANY_MARKER = re.compile("|".join(re.escape(marker) for pair in _MARKERS for marker in pair))
# Prompts commonly ask for these, and then the harness expects to read them.
_OFTEN_PROMPTED = ("<thinking>", "<thought>", "<reasoning>")
_ANSWER_WRAPPERS = (
    ("<response>", "</response>"),
    ("<answer>", "</answer>"),
    ("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ("<|begin_of_solution|>", "<|end_of_solution|>"),
)
_QUOTED_CHARS = 12


def prompt_of(request: ModelRequest) -> str:
    return "\n".join([request.system or "", *(message["content"] for message in request.messages)])


def has_marker(text: str) -> bool:
    return bool(_ANY_MARKER.search(text))


def opens_thought(text: str) -> bool:
    """Whether the text closes a thought that it did not open, as when the chat template opens it."""
    return any(closing in text and opening not in text for opening, closing in _MARKERS)


def has_thought(reply: ModelReply) -> bool:
    return bool(reply.thinking or reply.thinking_tokens)


def split_thinking(reply: ModelReply, request: ModelRequest) -> ModelReply:
    """The reply with inline thinking moved from `text` to `thinking`. Markers that it only quotes stay."""
    text = reply.text
    thoughts: list[str] = []
    if has_marker(text):
        prompt, may_be_cut = prompt_of(request), reply.stop_reason != "end" or bool(request.stop)
        while found := _leading_thought(text, prompt, may_be_cut=may_be_cut, first=not thoughts):
            thoughts.append(found[0].strip())
            text = found[1].lstrip()
        for opening, closing in _ANSWER_WRAPPERS if thoughts else ():
            if text.startswith(opening) and opening not in prompt:
                text = text.removeprefix(opening).rstrip().removesuffix(closing).strip()
    if thoughts:
        thinking = "\n\n".join(filter(None, [reply.thinking, *thoughts]))
        # Even an empty thought takes tokens.
        return replace(reply, text=text, thinking=thinking, thinking_tokens=reply.thinking_tokens or 1)
    # Servers that split the thought off themselves leave the line breaks that followed it.
    return replace(reply, text=text.lstrip()) if has_thought(reply) and not reply.tool_calls else reply


def _leading_thought(text: str, prompt: str, *, may_be_cut: bool, first: bool) -> tuple[str, str] | None:
    """The thought with which the text begins, and the rest."""
    text = text.lstrip()
    pairs = [pair for pair in _MARKERS if not (pair[0] in _OFTEN_PROMPTED and pair[0] in prompt)]
    for opening, closing in pairs:
        if not text.startswith(opening):
            continue
        if closing not in text:
            is_quoted = opening in prompt and not may_be_cut
            return None if is_quoted else (text[len(opening) :], "")
        end = _closing_at(text, closing, prompt)
        if end is None:
            end = text.rindex(closing)
            if text[: end + len(closing)] in prompt:
                return None
        return text[len(opening) : end], text[end + len(closing) :]
    for opening, closing in pairs if first else ():
        end = _closing_at(text, closing, prompt)
        if end is not None and text.count(opening, 0, end) <= text.count(closing, 0, end):
            return text[:end], text[end + len(closing) :]
    return None


def _closing_at(text: str, closing: str, prompt: str) -> int | None:
    """Where the first closing marker stands that is not a quotation."""
    for match in re.finditer(re.escape(closing), text):
        start, end = match.span()
        before, after = text[start - 1 : start], text[end : end + 1]
        if before and before == after and before in "`'\"":
            continue
        if closing not in prompt:
            return start
        if after == "\n" and text[max(0, start - _QUOTED_CHARS) : end + _QUOTED_CHARS] not in prompt:
            return start
    return None
