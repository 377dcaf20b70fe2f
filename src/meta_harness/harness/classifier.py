"""What the classification seeds share: an index of examples, a prompt's parts, and reading a reply."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from meta_harness.harness.base import BaseHarness, Document, Example
from meta_harness.harness.labels import normalize, read_label
from meta_harness.harness.retrieval import Bm25, Index
from meta_harness.harness.text import clip, words

_LEAD = re.compile(r"(?i)^[\s*]*labels?\s*:")
# A first line that only leads up to the answer: empty, or like "Sure!" and "The label is:".
_OPENING = re.compile(r"(?:^|[!:.,！：。，])[\s*]*$")


class Classifier(BaseHarness):
    """Retrieves the closest examples, shows them to the model, and reads the label in its reply."""

    shots = 5
    """How many examples to retrieve."""
    example_chars = 300
    """Where an example is clipped."""
    query_chars = 4000
    """Where the text to label is clipped."""

    def __init__(self) -> None:
        super().__init__()
        self.index = self.make_index()

    def make_index(self) -> Index:
        """The empty index that `learn` fills."""
        return Bm25(words)

    def learn(self, example: Example) -> None:
        self.index.add(example)

    def freeze(self) -> None:
        self.index.fit()

    def retrieve(self, query: str, context: dict[str, Any]) -> list[Document]:
        return self.index.search(query, self.shots)

    def build_context(self, query: str, retrieved: list[Document]) -> str:
        return self.prompt(query, retrieved, list_labels=not retrieved)

    def solve(self, query: str) -> dict[str, Any]:
        return self.decide(query, self.retrieve(query, {}))

    def decide(self, query: str, retrieved: list[Document]) -> dict[str, Any]:
        """The answer, given what was retrieved."""
        return self.ask(self.build_context(query, retrieved))

    def parse_output(self, raw: str) -> dict[str, Any]:
        """The first line's label; if that is no known label, the one that the rest of the reply states."""
        first, *rest = [_LEAD.sub("", line) for line in raw.strip().split("\n")]
        if not self.multi_label:
            return {"label": self._known(first) or self._known(raw) or first.strip()}
        parts, *others = [re.split("[;；]", line) for line in (first, *rest)]
        if not any(map(self._known, parts)):
            lists = [other for other in others if any(map(self._known, other))]
            parts = lists[0] if len(lists) == 1 else parts
        return {"label": [self._known(part) or part.strip() for part in parts if part.strip()]}

    def prompt(
        self, query: str, examples: Iterable[Document] = (), *, list_labels: bool = False, note: str = ""
    ) -> str:
        """Instructions, examples in the order given, a note and the query. Fixed text leads, to be cached."""
        wanted = 'its labels, with ";" between them,' if self.multi_label else "its label"
        parts = [
            self.description,
            f"Classify each text. Reply with {wanted} and nothing else.",
            f"Labels: {'; '.join(self.labels)}" if list_labels and self.labels else "",
            *(f"Text: {clip(e.text, self.example_chars)}\nLabel: {self.written(e)}" for e in examples),
            "\n".join(filter(None, [note, f"Text: {clip(query, self.query_chars)}", "Label:"])),
        ]
        return "\n\n".join(filter(None, parts))

    def ask(self, prompt: str, among: Sequence[Document] = ()) -> dict[str, Any]:
        """The model's answer. With `among`, the reply must be the label of one of those examples."""
        system, messages = as_turns(prompt)
        if choices := list(dict.fromkeys(map(self.written, among))):
            reply = self.model.chat(messages, system=system, choices=choices)
        else:
            reply = self.model.chat(messages, system=system, max_tokens=self._reply_tokens(), stop=["\n"])
            if reply.stop_reason == "end" and self._is_opening(reply.text):
                # The label would have come after the line break that stopped the reply.
                reply = self.model.chat(messages, system=system)
        return self.parse_output(reply.text)

    def review_prompt(self, query: str, draft: dict[str, Any], evidence: Sequence[Document]) -> str:
        """A prompt that asks the model to keep or revise a draft."""
        note = f"Draft label: {'; '.join(labels_in(draft))}. Keep it unless another fits better."
        return self.prompt(query, evidence, note=note)

    def evidence(self, query: str, draft: dict[str, Any]) -> list[Document]:
        """The closest examples with the draft's labels, then as many with others."""
        nearby = self.index.search(query, 200)
        support = [example for example in nearby if self.agrees(example, draft)]
        against = [example for example in nearby if not self.agrees(example, draft)]
        return [*support[: self.shots], *against[: self.shots]]

    def written(self, example: Document) -> str:
        """An example's labels as a prompt shows them."""
        return "; ".join(example.metadata["labels"])

    def answer_of(self, ranked: Sequence[Document]) -> dict[str, Any]:
        """The labels of the first example as an answer. With no example, the first known label."""
        labels = list(ranked[0].metadata["labels"] if ranked else self.labels[:1]) or [""]
        return {"label": labels if self.multi_label else labels[0]}

    def agrees(self, example: Document, answer: dict[str, Any]) -> bool:
        """Whether the example has exactly the answer's labels."""
        return set(example.metadata["labels"]) == set(labels_in(answer))

    def _known(self, text: str) -> str | None:
        """The one known label that the text states, read as the grader reads it."""
        if text.strip() in self.labels:
            return text.strip()
        spellings = {normalize(label): label for label in self.labels}
        return spellings.get(read_label(text, spellings))

    def _is_opening(self, line: str) -> bool:
        if not self.labels:
            return not line.strip()
        known = set(self.labels).intersection(labels_in(Classifier.parse_output(self, line)))
        return not known and bool(_OPENING.search(line))

    def _reply_tokens(self) -> int:
        # Room for the longest label at two ASCII characters a token, or a token for each byte of others.
        sizes = (len(label) // 2 if label.isascii() else len(label.encode()) for label in self.labels)
        return (max(sizes, default=28) + 4) * (4 if self.multi_label else 1)


def as_turns(prompt: str) -> tuple[str | None, list[dict[str, Any]]]:
    """A system message and a conversation in which the prompt's examples are turns already answered.

    Given examples in one message, a small model tends to answer the text and not to label it.
    """
    *paragraphs, question = prompt.split("\n\n")
    turns = [("user", question.removesuffix("\nLabel:"))]
    while paragraphs and (example := re.fullmatch(r"(Text: .*)\nLabel: (.+)", paragraphs[-1])):
        turns += [("assistant", example[2]), ("user", example[1])]
        paragraphs.pop()
    if len(turns) == 1:
        return None, [{"role": "user", "content": prompt}]
    return "\n\n".join(paragraphs) or None, [{"role": role, "content": text} for role, text in turns[::-1]]


def labels_in(answer: dict[str, Any]) -> list[str]:
    """An answer's label or labels, as a list."""
    label = answer["label"]
    return [label] if isinstance(label, str) else list(label)
