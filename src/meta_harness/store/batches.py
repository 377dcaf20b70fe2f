"""The batches that are open at a provider: a file for each, from before it is sent until it is deleted.

A file holds no prompt. It travels with `push`, so any copy of the workspace can collect the replies.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from meta_harness.errors import InputError
from meta_harness.store.files import atomic, writing


class BatchedCall(NamedTuple):
    """One request of a batch, with the most that it can use. `key` is its reply's in the call cache."""

    key: str
    role: str
    candidate: str | None
    split: str | None
    sample_id: str | None
    input_tokens: int
    output_tokens: int
    cost_usd: float
    is_forwarded: bool
    is_marked: bool
    ignored: tuple[str, ...]


@dataclass
class OpenBatch:
    name: str
    """Ours, and the start of each `custom_id`."""
    model: dict[str, Any]
    """The keys of `[model]` when it was sent."""
    api: str
    """The dialect's name."""
    sent_at: float
    calls: list[BatchedCall]
    id: str | None = None
    """The provider's. None until it has answered, when the batch may exist all the same."""
    cancelled_at: float | None = None
    is_collected: bool = False
    """Its replies are cached and charged, and it only remains to be deleted."""
    iteration: int = 0
    """The one in which it was sent."""

    def __str__(self) -> str:
        return f"{self.id or self.name} ({len(self.calls):,} calls to {self.model.get('name')})"

    @property
    def is_turn(self) -> bool:
        """Whether it holds a turn of the proposer, and not an evaluation's calls."""
        return any(call.role == "proposer" for call in self.calls)

    @property
    def worst_usd(self) -> float:
        return 0.0 if self.is_collected else sum(call.cost_usd for call in self.calls)

    def save(self, folder: Path) -> None:
        with writing(folder):
            folder.mkdir(exist_ok=True)
        with atomic(folder / f"{self.name}.json") as temporary:
            temporary.write_bytes(orjson.dumps(self, default=list))

    def remove(self, folder: Path) -> None:
        with writing(folder):
            (folder / f"{self.name}.json").unlink(missing_ok=True)


def open_batches(folder: Path) -> list[OpenBatch]:
    """The oldest first. Raises InputError for a damaged file, which may stand for money that is owed."""
    batches = []
    for path in folder.glob("*.json"):
        try:
            fields = orjson.loads(path.read_bytes())
            calls = [BatchedCall(*call) for call in fields["calls"]]
            batches.append(OpenBatch(**fields | {"name": path.stem, "calls": calls}))
        except FileNotFoundError:
            continue
        except (ValueError, TypeError, KeyError, OSError):
            raise InputError(
                f"{path}, the record of an open batch, is damaged. Cancel the batch in the provider's "
                "console and delete the file. Its calls will be paid for again."
            ) from None
    return sorted(batches, key=lambda batch: batch.sent_at)
