"""How far the agent has come in an iteration, saved so that a stopped search need not pay for it again."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from meta_harness.proposer.claude.conversation import Conversation
from meta_harness.store.files import read_index, write_text


@dataclass
class Progress:
    conversation: Conversation
    turns: int = 0
    repairs: int = 0
    spent_usd: float = 0.0
    warned: bool = False
    handing_over: bool = False
    recent_calls: list[str] = field(default_factory=list)

    def save(self, path: Path) -> None:
        write_text(path, json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """None if it is absent or damaged."""
        if not (saved := read_index(path)):
            return None
        return cls(Conversation(**saved.pop("conversation")), **saved)
