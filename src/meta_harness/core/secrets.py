"""Keeps the values of secret variables out of text."""

import json
import re
from collections.abc import Iterable, Mapping

from meta_harness.records import Step

MASK = "[redacted]"
# AUTHORIZATION names a secret, and GIT_AUTHOR_NAME does not.
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH(?!OR(?!I[SZ]))", re.IGNORECASE)
# Masking a value such as `1` or `true` would ruin every output, and hide nothing.
_SHORTEST = 8
_SHORTEST_IF_NAMED = 4
_FLAGS = {"true", "false", "none", "null"}


def secret_values(variables: Mapping[str, str], *, by_name_only: bool = False) -> set[str]:
    """The values worth masking: those whose name says so and, unless `by_name_only`, any long one."""
    return {
        value
        for name, value in variables.items()
        if (_SECRET_NAME.search(name) and len(value) >= _SHORTEST_IF_NAMED and value.lower() not in _FLAGS)
        or (len(value) >= _SHORTEST and not by_name_only)
    }


class Redactor:
    """Masks each value as it is, line by line, and as JSON spells it. Other encodings get past it."""

    def __init__(self, values: Iterable[str]) -> None:
        forms = set(values)
        forms |= {line for value in forms for line in value.splitlines() if len(line) >= _SHORTEST}
        # A tool call's arguments are JSON inside JSON.
        for _ in range(2):
            forms |= {json.dumps(form, ensure_ascii=plain)[1:-1] for form in forms for plain in (True, False)}
        self._forms = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, self._forms))) if forms else None

    def __call__(self, text: str) -> str:
        return self._pattern.sub(MASK, text) if self._pattern else text

    def pieces(self, text: str) -> str:
        """For text that was cut, perhaps in the middle of a value, at one of its ends or line breaks."""
        return "\n".join(map(self._trim, self(text).split("\n"))) if self._pattern else text

    def _trim(self, text: str) -> str:
        for form in self._forms:
            for size in range(min(len(form) - 1, len(text)), _SHORTEST_IF_NAMED - 1, -1):
                if text.endswith(form[:size]):
                    text = text[:-size] + MASK
                if text.startswith(form[-size:]):
                    text = MASK + text[size:]
        return text

    def step(self, step: Step) -> Step:
        if not self._pattern:
            return step
        return step._replace(
            input=step.input and self(step.input),
            output=step.output and self(step.output),
            detail=step.detail and self._detail(step.detail),
        )

    def _detail(self, detail: str) -> str:
        """The outer keys stay unmasked, since the SQL views look them up."""
        masked = {key: self._within(value) for key, value in json.loads(detail).items()}
        return json.dumps(masked, ensure_ascii=False)

    def _within(self, value: object) -> object:
        """Masks only texts, since a secret of digits may also occur in a number."""
        if isinstance(value, dict):
            return {self(key): self._within(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._within(item) for item in value]
        return self(value) if isinstance(value, str) else value
