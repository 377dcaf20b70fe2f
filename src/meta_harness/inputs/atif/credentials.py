"""Masks the credentials in imported trajectories, which a proposer would otherwise send to its model."""

import re
from collections.abc import Mapping
from typing import Any

from meta_harness.core.secrets import MASK

_NAME = r"(?:api|access|secret|private)[_-]?key|token|secret|password|passwd"
_SECRET_NAME = re.compile(rf"(?:{_NAME}|(?-i:_KEY))$", re.IGNORECASE)
_SHORTEST = 8
# Where a form has a group, that is the text before the credential, and stays.
_FORMS = [
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)",
    r"(?:\b|(?<=\\n))(?:sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|hf_|AIza)[\w-]{20,}",
    r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    r"(?<![\w-])eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*",
    r"""(?i:(authorization\\*["']?\s*[:=]\s*\\*["']?(?:bearer|basic|token) +))[\w.~+/=-]{8,}""",
    r"(://[^\s:/@]*:)[^\s/@]+(?=@)",
    rf"""(?i:((?:{_NAME})\\*["']?\s*[:=]\s*\\*["']))[^\s"'\\]{{8,}}""",
    # Without quotes or a digit, it is more likely code: `token = next_token`.
    rf"""(?i:((?:{_NAME}) *[:=] *))(?=[^\s"'\\(]{{0,200}}\d)[^\s"'\\(]{{8,}}""",
]


class Credentials:
    """Knows them by their form, by the name that they are given, or as values of this machine's variables."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        known = [value for name, value in variables.items() if _is_secret(name, value)]
        self._pattern = re.compile("|".join([*_FORMS, *map(re.escape, sorted(known, key=len, reverse=True))]))

    def mask(self, value: Any) -> Any:
        """A copy of a JSON value."""
        if isinstance(value, dict):
            return {key: MASK if _is_secret(key, item) else self.mask(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask(item) for item in value]
        return self._pattern.sub(_masked, value) if isinstance(value, str) else value


def _is_secret(name: str, value: object) -> bool:
    return isinstance(value, str) and len(value) >= _SHORTEST and bool(_SECRET_NAME.search(name))


def _masked(found: re.Match[str]) -> str:
    return "".join(filter(None, found.groups())) + MASK
