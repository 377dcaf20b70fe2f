"""What the dialects share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol

from meta_harness.models.base import ModelReply, ModelRequest


class Json(Protocol):
    """As `orjson`, which an export lacks. `loads` raises a ValueError for what is not JSON."""

    @property
    def dumps(self) -> Callable[[Any], bytes]: ...

    @property
    def loads(self) -> Callable[[str], Any]: ...


class Dialect(ABC):
    """One model at one endpoint. It sends nothing itself."""

    headers: ClassVar[dict[str, str]] = {}

    def __init__(self, url: str, name: str, settings: Mapping[str, Any], json: Json) -> None:
        self.url, self._name, self._settings, self._json = url, name, settings, json

    @abstractmethod
    def encode(self, request: ModelRequest, *, enforce_choices: bool) -> dict[str, Any]: ...

    @abstractmethod
    def decode(self, payload: dict[str, Any]) -> ModelReply:
        """Counts that the endpoint left out are 0. A garbled payload raises a lookup or type error."""

    def adapt(self, body: dict[str, Any], complaint: str) -> bool:
        """Stops sending a default of ours that the endpoint complains of. Returns whether `body` held one."""
        return False


def count(usage: Any, field: str) -> int:
    """A token count from a usage object; 0 if it is absent or makes no sense."""
    value = usage.get(field) if isinstance(usage, dict) else None
    return int(value) if isinstance(value, int | float) and 0 < value < 2**31 else 0
