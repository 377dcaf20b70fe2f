"""Rows that a proposer could once see and that are held out now, and what it wrote while it could."""

import json
from pathlib import Path

from meta_harness.evaluation.results import Results
from meta_harness.records import digest
from meta_harness.store.files import write_text

# Shorter texts occur by chance.
_REDACTED_CHARS = 12


class Moved:
    """No search for text finds a paraphrase, so notes and hypotheses from before a move are withheld."""

    def __init__(self, results: Results, file: Path) -> None:
        self._file = file
        self.inputs: list[str] = [row["input"] for row in results.analysis.named("view_moved")]
        known, last = json.loads(file.read_bytes()) if file.exists() else ([], -1)
        self._digests = sorted(map(digest, self.inputs))
        self.is_new = not set(self._digests) <= set(known)
        """Whether a row has moved since `save`."""
        self.iteration: int = last
        """The last iteration that may have seen one of them."""
        if self.is_new:
            self.iteration = results.analysis.named("view_last_iteration")[0]["iteration"]

    def save(self) -> None:
        write_text(self._file, json.dumps([self._digests, self.iteration]))

    def redact(self, text: str) -> str:
        for moved in self.inputs:
            if len(moved) >= _REDACTED_CHARS:
                text = text.replace(moved, "[removed]")
        return text
