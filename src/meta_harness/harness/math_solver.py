"""A math harness in parts: solved problems from the corpus, one worked reply, and its final answer."""

import re
from collections import Counter
from typing import Any

from meta_harness.harness.answers import boxes, stated_value
from meta_harness.harness.base import BaseHarness, Document, Example
from meta_harness.harness.text import clip, words

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:[./]\d+)?")
_NEXT_PROBLEM = "\nProblem:"


def final_answer(text: str) -> str:
    """The last box, or else the value that a reply states. Empty if there is none, or it is hedged."""
    return stated_value(text, last_box=True) or ""


def last_number(text: str) -> str:
    numbers = _NUMBER.findall(text)
    return numbers[-1] if numbers else ""


def distinct(documents: list[Document], overlap: float = 0.6) -> list[Document]:
    """Without those whose words have a Jaccard index of `overlap` or more with an earlier one's."""
    kept: list[tuple[Document, set[str]]] = []
    for document in documents:
        terms = set(words(document.text))
        if all(len(terms & other) < overlap * len(terms | other) for _, other in kept):
            kept.append((document, terms))
    return [document for document, _ in kept]


def solution(document: Document) -> str:
    """The worked solution of a corpus document, if it has one."""
    return str(document.metadata.get("solution") or "")


class MathSolver(BaseHarness):
    """Retrieves nothing until `retrieve` is overridden."""

    instruction = "Solve the last problem step by step, and end with the final answer in \\boxed{}."
    shots = 3
    """The most solved problems to show."""
    solution_chars = 3000
    """A longer solution loses its middle."""
    concludes = False
    """When a reply states no answer, ask for it in a second, short call."""
    guesses = False
    """When a reply states no answer, take its last number."""
    votes = 1
    """Replies to draw. The commonest answer wins."""

    def learn(self, example: Example) -> None:
        """Keeps nothing: the corpus has the train rows."""

    def similar(self, query: str, k: int) -> list[Document]:
        """By BM25, with LaTeX commands kept whole."""
        return self.corpus.search(query, k, tokenizer="latex")

    def build_context(self, query: str, retrieved: list[Document]) -> str:
        shown = [self.show(document) for document in retrieved[: self.shots]]
        parts = [self.description, self.instruction, *shown, f"Problem: {query}\nSolution:"]
        return "\n\n".join(filter(None, parts))

    def show(self, document: Document) -> str:
        worked = clip(solution(document), self.solution_chars)
        if document.label and not boxes(worked):
            worked = f"{worked} The answer is \\boxed{{{document.label}}}.".lstrip()
        return f"Problem: {document.text}\nSolution: {worked}" if worked else document.text

    def parse_output(self, raw: str) -> dict[str, Any]:
        return {"answer": final_answer(raw) or (last_number(raw) if self.guesses else "")}

    def solve(self, query: str) -> dict[str, Any]:
        prompt = self.build_context(query, self.retrieve(query, {}))
        answers = Counter(self.draw(query, prompt) for _ in range(self.votes))
        return {"answer": next((answer for answer, _ in answers.most_common() if answer), "")}

    def work(self, prompt: str) -> str:
        """One reply, without the further problems that a small model goes on to make up."""
        reply = self.model.chat([{"role": "user", "content": prompt}], stop=[_NEXT_PROBLEM])
        if reply.stop_reason != "end" or final_answer(reply.text):
            return reply.text
        # The reply may have been stopped where it restated the problem.
        raw, *rest = self.model(prompt).split(_NEXT_PROBLEM)
        while rest and not final_answer(raw):
            raw += _NEXT_PROBLEM + rest.pop(0)
        return raw

    def draw(self, query: str, prompt: str) -> str:
        """The answer of one reply."""
        raw = self.work(prompt)
        if self.concludes and not final_answer(raw):
            request = "Reply with only the final answer, in \\boxed{}."
            closing = self.model(f"Problem: {query}\n\nWork so far: {raw}\n\n{request}", max_tokens=32)
            raw = closing if final_answer(closing) else f"{raw}\n#### {last_number(closing)}"
        return str(self.parse_output(raw)["answer"])
