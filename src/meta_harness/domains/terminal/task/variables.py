"""A task's variables. Host values are read at the moment of use and never kept in a Task."""

import os
import re
from collections.abc import Collection, Mapping

from meta_harness.errors import InputError

# Only a whole value is a template: "${HOME}/bin" is literal text in this format.
_TEMPLATE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


def resolve_env(env: Mapping[str, str], allowed: Collection[str]) -> dict[str, str]:
    """Fills in `${NAME}` and `${NAME:-default}`. A host variable that is not in `allowed` counts as unset.

    Raises InputError if such a variable has no default.
    """
    return {key: _resolve(value, allowed) for key, value in env.items()}


def _resolve(value: str, allowed: Collection[str]) -> str:
    match = _TEMPLATE.fullmatch(value)
    if not match:
        return value
    name, default = match.groups()
    if name in allowed and name in os.environ:
        return os.environ[name]
    if default is not None:
        return default
    if name in allowed:
        raise InputError(f"The task needs the host variable {name}, which is not set. Export it.")
    raise InputError(
        f"The task asks for the host's {name}. To allow that, list it in [terminal] host_variables."
    )
