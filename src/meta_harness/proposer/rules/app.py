"""Rules for an app: each adds a paragraph to a prompt, with train rows or the form of their answers."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import Any

from meta_harness.analysis.connection import Row
from meta_harness.core.text import counted
from meta_harness.errors import InputError
from meta_harness.harness.base import Example
from meta_harness.harness.labels import normalize
from meta_harness.harness.retrieval import TfIdf
from meta_harness.harness.text import phrases_and_grams
from meta_harness.inputs.datasets.columns import input_names
from meta_harness.proposer.checks.drafts import APP_FOLDER
from meta_harness.proposer.context import ProposerContext
from meta_harness.proposer.rules.findings import Proposal, take_name
from meta_harness.proposer.rules.prompts import Prompt, find_prompts
from meta_harness.proposer.rules.strings import strings_of
from meta_harness.proposer.rules.template import squeezed
from meta_harness.records import BASELINE

HEADING = "Examples with their right answers:"
"""Later examples go under it too."""
_PARENTS, _PROMPTS = 3, 2
_TRIALS_READ = 12
_MOST_TRAIN_ROWS = 5000
_NEW_EXAMPLES, _MOST_EXAMPLES = 6, 30
_EXAMPLE_CHARS, _PARAGRAPH_CHARS = 1500, 4000
_MOST_LABELS = 100
_MISSHAPEN = {"label_outside_set", "invalid_output", "cut_off", "no_answer"}

_CALLS = """
select trial_id, input, output, detail, json_exists(detail, 'tool_calls') as calls_tool
from steps
where kind = 'model' and trial_id in (
    select trial_id from trials where candidate = $name and calls > 0 order by sample_id, repeat limit $most
) and candidate = $name
order by trial_id, step
"""
_MISTAKES = """
select confusions.target, prediction, list(input order by sample_id) as inputs
from confusions
join samples on split = 'search' and list_contains(sample_ids, sample_id)
where candidate = ?
group by all
order by len(inputs) desc, 1, 2
"""


@dataclass(frozen=True)
class Edit:
    """`text` is the whole new prompt."""

    name: str
    change: str
    text: str


def proposals(context: ProposerContext) -> Iterator[Proposal]:
    """Every untried edit of the best candidates. Raises InputError if the app has no prompt to be found."""
    rows = context.sql("select candidate, parent_ref, version from candidates order by serial")
    names, versions = {row["candidate"] for row in rows}, {row["version"] for row in rows}
    # The others were made from an earlier state of the app, and lack the user's later changes.
    current: dict[str, Row] = {row["candidate"]: row for row in rows if row["candidate"] == BASELINE}
    for row in rows:
        if row["parent_ref"] in current:
            current[row["candidate"]] = row
    ranked = context.sql("select candidate from leaderboard order by rank")
    parents = [row["candidate"] for row in ranked if row["candidate"] in current][:_PARENTS]
    train, has_prompt = _Train(context), False
    for name in parents:
        children = [row["version"] for row in rows if row["parent_ref"] == name]
        parent = _Parent(context, train, name, current[name]["version"], children)
        for prompt in parent.prompts[:_PROMPTS]:
            has_prompt = True
            for edit in parent.edits(prompt):
                if (source := prompt.file_with(edit.text)) is None:
                    continue
                if (version := parent.version_with(prompt.path, source)) not in versions:
                    versions.add(version)
                    hypothesis = f"Adding {edit.change} to {prompt.path} will raise the score of {name}."
                    new_name = take_name(f"{edit.name}_{context.iteration}", names)
                    yield Proposal(new_name, name, hypothesis, source, APP_FOLDER + prompt.path)
    if parents and not has_prompt:
        raise InputError(
            "The rules proposer edits prompts, and finds none: no text of an editable file is in most of the "
            "app's calls. Add the prompt's file to `editable` under [app], or set [proposer] kind to "
            '"agent" or "command".'
        )


class _Train:
    """The train rows that are short enough to show."""

    def __init__(self, context: ProposerContext) -> None:
        # A math row's target is its worked solution.
        answer = "targets[1]" if context.config.task.domain == "math" else "target"
        rows = context.sql(
            f"select input, {answer} as answer from samples where split = 'train' and answer <> '' "
            "and len(input) + len(answer) <= ? order by sample_id limit ?",
            [_EXAMPLE_CHARS, _MOST_TRAIN_ROWS],
        )
        self.rows = [Example(_shown(row["input"]), row["answer"]) for row in rows]

    @cached_property
    def _index(self) -> TfIdf:
        index = TfIdf(phrases_and_grams)
        for row in self.rows:
            index.add(row)
        return index

    def nearest(self, texts: Iterable[str], answer: str | None = None) -> Iterator[Example]:
        """The rows that are most like these texts first. With `answer`, only those that have it."""
        for found in self._index.ranked(" ".join(text[:_EXAMPLE_CHARS] for text in islice(texts, 20))):
            if answer is None or found.label == answer:
                yield self.rows[int(found.id or 0)]


class _Parent:
    """A candidate to build on, with what its results on the search split show."""

    def __init__(
        self, context: ProposerContext, train: _Train, name: str, version: str, children: Sequence[str]
    ) -> None:
        assert context.config.app
        self._context, self._train, self._tree = context, train, context.tree(version)
        self._children = [context.tree(child) for child in children]
        steps = context.sql(_CALLS, {"name": name, "most": _TRIALS_READ})
        self.prompts = find_prompts(context.config.app, self._tree, steps, input_names(context.config.task))
        last = {step["trial_id"]: step for step in steps}.values()
        self._replies = [step["output"] or "" for step in last if step["output"] or step["calls_tool"]]
        self._mistakes = context.sql(_MISTAKES, [name])
        causes = context.sql("select distinct cause from failure_groups where candidate = ?", [name])
        self._causes = {row["cause"] for row in causes}

    def version_with(self, path: str, source: str) -> str:
        executable = [path] if self._tree.files[path].executable else []
        return self._tree.changed({path: source.encode()}, executable=executable).version

    def edits(self, prompt: Prompt) -> Iterator[Edit]:
        """The most promising first."""
        rules: list[Callable[[Prompt], Edit | None]] = [self._for_failures, self._each_label, self._contrasts]
        rules.insert(0 if self._is_misshapen() else len(rules), self._answer_form)
        return filter(None, (rule(prompt) for rule in rules))

    def _is_misshapen(self) -> bool:
        """Whether some answers fail by their form. An app's fallback can hide that, so replies count too."""
        if labels := {normalize(label) for label in self._context.labels}:
            wordy = [reply for reply in self._replies if _is_prose(reply) and normalize(reply) not in labels]
            return bool(self._causes & _MISSHAPEN) or 2 * len(wordy) > len(self._replies)
        return bool(self._causes & _MISSHAPEN) or any(
            _object(row["prediction"]) is None
            if _object(row["target"])
            else normalize(row["target"]) in normalize(row["prediction"] or "")
            for row in self._mistakes
        )

    @cached_property
    def _is_structured(self) -> bool:
        """Whether the app has the model answer with JSON or a tool call, which a rule must not undo."""
        return 2 * sum(map(_is_prose, self._replies)) < len(self._replies)

    @cached_property
    def _caption(self) -> str:
        """What an example calls its answer: the key that holds the label, where replies are JSON."""
        labels = {normalize(label) for label in self._context.labels}
        keys = Counter(
            key
            for reply in self._replies
            for key, value in (_object(reply) or {}).items()
            if normalize(str(value)) in labels and re.fullmatch(r"\w{1,30}", key)
        )
        return keys.most_common(1)[0][0] if keys else "Answer"

    def _answer_form(self, prompt: Prompt) -> Edit | None:
        labels, answers = self._context.labels, [row.label for row in self._train.rows]
        objects = [_object(answer) for answer in answers]
        if 0 < len(labels) <= _MOST_LABELS:
            name, change, listed = "labels", "the list of allowed labels", ", ".join(labels)
            if self._context.multi_label:
                text = f"The answer is one or more of these, spelt exactly so: {listed}"
            elif self._is_structured:
                text = f"The answer is exactly one of these, spelt exactly so: {listed}"
            else:
                text = f"Your final reply must be exactly one of these, with no other words: {listed}"
        elif objects and all(objects):
            keys = ", ".join(dict.fromkeys(key for found in objects for key in found or ()))
            name, change = "answer_form", "the keys of the answer"
            text = f"Your final reply must be one JSON object and nothing else, with these keys: {keys}"
        elif self._is_misshapen() and not self._is_structured:
            name, change = "answer_form", "a request for the answer alone"
            text = "Your final reply must be the answer alone, with no explanation."
        else:
            return None
        if prompt.template.has(text) or not (escaped := prompt.template.escaped(text)):
            return None
        return Edit(name, change, prompt.template.with_paragraph(escaped))

    def _for_failures(self, prompt: Prompt) -> Edit | None:
        """For each of the commonest mistakes, the train row most like it that has the right answer."""
        groups = [
            self._train.nearest(row["inputs"], row["target"] if self._context.labels else None)
            for row in self._mistakes[: 2 * _NEW_EXAMPLES]
        ]
        rows = self._in_turn(prompt, groups or [self._train.rows], _NEW_EXAMPLES)
        wrong = sum(len(row["inputs"]) for row in self._mistakes)
        chosen = f", chosen for its {wrong} wrong answers," if wrong else ""
        return self._with_examples(prompt, "examples", rows, chosen)

    def _contrasts(self, prompt: Prompt) -> Edit | None:
        """For two labels that it confuses, a row of each that is like the inputs that it got wrong."""
        pairs = [row for row in self._mistakes if row["prediction"] in self._context.labels]
        pairs = pairs[: _NEW_EXAMPLES // 2]
        groups = [
            self._train.nearest(row["inputs"], row[key]) for row in pairs for key in ("target", "prediction")
        ]
        confused = "; ".join(f"{row['target']} and {row['prediction']}" for row in pairs)
        rows = self._in_turn(prompt, groups, len(groups))
        return self._with_examples(prompt, "contrasts", rows, f", to tell apart {confused},")

    def _each_label(self, prompt: Prompt) -> Edit | None:
        """A typical row of each label that the prompt has no example of."""
        inputs = defaultdict(list)
        for row in self._train.rows:
            inputs[row.label].append(row.input)
        shown = {line.strip() for line in prompt.template.text.split("\n")}
        labels = [label for label in self._context.labels if f"{self._caption}: {label}" not in shown]
        if len(labels) > _MOST_EXAMPLES:
            return None
        groups = [self._train.nearest(inputs[label], label) for label in labels]
        rows = self._in_turn(prompt, groups, len(labels), repeat_siblings=True)
        return self._with_examples(prompt, "each_label", rows, ", one for each label that had none,")

    def _in_turn(
        self, prompt: Prompt, groups: Sequence[Iterable[Example]], most: int, *, repeat_siblings: bool = False
    ) -> list[str]:
        """The first new rows of each group, written out. Those that a sibling has tried are not new."""
        seen = squeezed(prompt.template.text)
        for tree in () if repeat_siblings else self._children:
            if prompt.path in tree.files:
                strings = strings_of(prompt.path, tree.text(prompt.path) or "")
                seen += squeezed(" ".join(string.text for string in strings))
        taken: set[str] = set()

        def new(rows: Iterable[Example]) -> Iterator[str]:
            for row in rows:
                given = f"Input: {row.input}".replace(" \n", "\n", 1)
                text = prompt.template.escaped(f"{given}\n{self._caption}: {row.label}")
                if text and text not in taken and squeezed(text) not in seen:
                    taken.add(text)
                    yield text

        return list(islice(filter(None, chain.from_iterable(zip_longest(*map(new, groups)))), most))

    def _with_examples(self, prompt: Prompt, name: str, examples: list[str], reason: str) -> Edit | None:
        template = prompt.template
        del examples[max(0, _MOST_EXAMPLES - template.text.count("Input:")) :]
        while sum(map(len, examples)) > _PARAGRAPH_CHARS:
            examples.pop()
        if not examples:
            return None
        text = template.with_paragraph(
            "\n\n".join([HEADING] * (not template.has(HEADING)) + examples), HEADING
        )
        return Edit(name, f"{counted(len(examples), 'train example')}{reason}", text)


def _shown(given: str) -> str:
    """A row of several columns gets a line for each."""
    if not (row := _object(given)):
        return given
    texts = (
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in row.values()
    )
    return "".join(f"\n{name}: {text}" for name, text in zip(row, texts, strict=True))


def _is_prose(reply: str) -> bool:
    """A reply that only calls a tool has no text."""
    return bool(reply.strip()) and not reply.lstrip().startswith(("{", "[", "<", "```"))


def _object(text: str | None) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        found = json.loads(re.sub(r"^\s*```\w*|```\s*$", "", text or ""))
        return found if isinstance(found, dict) else None
    return None
