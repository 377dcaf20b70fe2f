"""Ends a trial at its uncached calls, so that it can run again from the cache once a batch has them."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from meta_harness.core.config.model import ModelConfig
from meta_harness.errors import DeferredError
from meta_harness.models.base import ModelRequest
from meta_harness.models.dispatch import Call

if TYPE_CHECKING:
    from meta_harness.models.client import ModelClient

# Calls that a harness makes side by side arrive within this time, and so share a wave.
_GATHER_S = 0.03


class Asked(NamedTuple):
    client: "ModelClient"
    request: ModelRequest
    call: Call


class Replay:
    """One trial, over all its runs. A run that gets no further than the last makes ordinary calls.

    So a call that failed in its batch, or a prompt that differs each time, is batched only once.
    `admit` says whether a call may be put off. A rehearsal ends where it would have a side effect.
    """

    __slots__ = ("_admit", "_awaited", "_bought", "_is_last", "_is_rehearsal", "asked", "has_advanced")

    def __init__(
        self, admit: Callable[["Replay", bytes, ModelConfig], bool], *, is_rehearsal: bool = False
    ) -> None:
        self.asked: dict[bytes, Asked] = {}
        """What this run put off, by key."""
        self.has_advanced = True
        """Whether this run has used a reply that the last one waited for."""
        self._admit, self._is_rehearsal = admit, is_rehearsal
        self._is_last = False
        self._awaited: tuple[bytes, ...] = ()
        self._bought: tuple[bytes, ...] = ()

    @property
    def has_waited(self) -> bool:
        return bool(self._bought)

    def wait_for(self, keys: tuple[bytes, ...]) -> None:
        """Ends a run whose calls are queued under these keys."""
        self._awaited, self._bought, self.has_advanced = keys, self._bought + keys, False

    def claims(self, key: bytes) -> bool:
        """Takes note of a cached reply. Returns whether it was bought for this trial."""
        self.has_advanced |= key in self._awaited
        return key in self._bought

    def before_side_effect(self) -> None:
        """What follows must not happen twice, so this run is the last."""
        if self.asked or self._is_rehearsal:
            raise DeferredError
        self._is_last = True

    async def defer(self, key: bytes, client: "ModelClient", request: ModelRequest, call: Call) -> None:
        """Raises DeferredError, unless the call is to be made now."""
        # With no `max_tokens` it embeds or counts, which costs too little to wait for.
        if self._is_last or not request.max_tokens or not self._admit(self, key, client.config):
            return
        self.asked[key] = Asked(client, request, call)
        await asyncio.sleep(_GATHER_S)
        if self.has_advanced:
            raise DeferredError
        self._is_last = True
        self.asked.clear()
