"""What pydantic refuses, as messages word it."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from meta_harness.errors import RequestError

M = TypeVar("M", bound=BaseModel)

# A request may have any number of unknown keys, of any length.
_MOST_PROBLEMS, _MOST_CHARS = 5, 200


def problems(error: ValidationError, unknown_key: str | None = None) -> list[str]:
    """Each as `dotted.name: reason`. `unknown_key` is the reason to give for a key that the model lacks."""
    found = []
    for each in error.errors():
        place, reason = ".".join(map(str, each["loc"])), each["msg"].removeprefix("Value error, ")
        if unknown_key and each["type"] == "extra_forbidden":
            reason = unknown_key
        found.append(f"{place}: {reason}" if place else reason)
    return found


def parse_arguments(model: type[M], arguments: Mapping[str, Any]) -> M:
    """Those of a request by a harness or a proposer. Raises RequestError."""
    try:
        return model.model_validate(arguments)
    except ValidationError as error:
        said = "; ".join(each[:_MOST_CHARS] for each in problems(error)[:_MOST_PROBLEMS])
        raise RequestError(f"Wrong arguments. {said}.") from None
