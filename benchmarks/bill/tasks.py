"""Public tasks, with a scripted model and a scripted proposer. The proposals are model-written."""

import csv
import json
import random
import shlex
import zlib

SIZES = {"banking77": (1000, 100), "lawbench": (200, 50), "gsm8k": (500, 50)}
"""Train and search rows."""
TASK_SETTINGS = {
    "banking77": {"input": "text", "label": "category"},
    "lawbench": {"input": "question", "label": "answer", "label_separator": ";", "label_prefix": "罪名:"},
    "gsm8k": {"input": "question", "label": "answer", "domain": "math"},
}

# Examples that every prompt shows, examples retrieved for each, and calls a sample. Half have no fixed ones.
PROPOSALS = [
    (0, 2, 1),
    (1, 1, 1),
    (0, 3, 1),
    (2, 0, 1),
    (0, 1, 2),
    (2, 1, 1),
    (0, 4, 1),
    (1, 1, 2),
    (0, 2, 2),
    (4, 1, 1),
]
_FIXED_UNIT = {"banking77": 77, "lawbench": 10, "gsm8k": 8}
_RETRIEVED_UNIT = {"banking77": 5, "lawbench": 5, "gsm8k": 2}

_CLASSIFIER = """
from meta_harness.harness.classifier import Classifier


class Harness(Classifier):
    shots = {retrieved}

    def solve(self, query):
        rows = self.index.examples[:{fixed}]
        fixed = [f"Text: {{each.input[:300]}}\\nLabel: {{each.label}}" for each in rows]
        rest = self.prompt(query, self.retrieve(query, {{}}) if self.shots else [])
        prompt = "\\n\\n".join(["Approach {number}.", *fixed, rest])
        for _ in range({calls}):
            reply = self.model(prompt, max_tokens=200)
        return self.parse_output(reply)
"""
_SOLVER = """
from meta_harness.harness.math_solver import MathSolver


class Harness(MathSolver):
    shots = {fixed} + {retrieved}
    votes = {calls}
    instruction = "Approach {number}. " + MathSolver.instruction

    def retrieve(self, query, context):
        fixed = self.similar("How many does he have in total?", {fixed}) if {fixed} else []
        return fixed + (self.similar(query, {retrieved}) if {retrieved} else [])
"""

READING_TURNS = 9
READ_BYTES = 6000
THOUGHT = "# I compare the failures with the successes before I decide what to change.\n" * 36
"""Stands for some 700 tokens of thinking a reply, which later turns carry."""


def write_task(folder, data, task, samples=None):
    """Writes train.jsonl and search.jsonl, and returns the search rows as (input, target)."""
    if task == "banking77":
        with (data / task / "train.csv").open(newline="") as file:
            rows = list(csv.DictReader(file))
    else:
        paths = [data / task / f"{name}.jsonl" for name in ("train", "search")]
        rows = [json.loads(line) for path in paths if path.exists() for line in path.open()]
    random.Random(0).shuffle(rows)
    (train, search), columns = SIZES[task], [TASK_SETTINGS[task][key] for key in ("input", "label")]
    for name, part in (("train", rows[:train]), ("search", rows[train : train + (samples or search)])):
        lines = [json.dumps({key: row[key] for key in columns}) + "\n" for row in part]
        (folder / f"{name}.jsonl").write_text("".join(lines))
    return [(row[columns[0]], row[columns[1]].removeprefix("罪名:")) for row in part]


def _letters(text):
    return "".join(text.split())[:120]


class Model:
    """Right more often the more examples it is shown, and alike for both versions."""

    def __init__(self, task, rows):
        self._word = "Problem:" if task == "gsm8k" else "Text:"
        self._targets = {_letters(text): target for text, target in rows}

    def __call__(self, prompt):
        asked, shown = _letters(prompt.rpartition(self._word)[2]), prompt.count(self._word)
        key = next((key for key in self._targets if asked.startswith(key)), None)
        if key is None:
            return "yes"
        luck = 0.8 * zlib.crc32(key.encode()) / 2**32 + 0.2 * zlib.crc32(f"{key}{shown}".encode()) / 2**32
        is_right = luck < 0.85 - 0.5 / shown**0.5
        if self._word == "Text:":
            return self._targets[key] if is_right else min(set(self._targets.values()) - {self._targets[key]})
        work, _, answer = self._targets[key].partition("####")
        return f"{work}To check:\n{work}The answer is \\boxed{{{answer.strip() if is_right else -1}}}."


class Proposer:
    """Reads for nine turns, writes two proposals, checks them and ends."""

    def __init__(self, task):
        self._task, self.iteration = task, 0

    def __call__(self, turn):
        self.iteration += not turn
        if turn < READING_TURNS:
            return self._bash(f"head -c {READ_BYTES * (turn + 1)} <(seq 100000) | tail -c {READ_BYTES}")
        if turn == READING_TURNS:
            return self._bash("\n".join(map(self._writing, (2 * self.iteration - 2, 2 * self.iteration - 1))))
        return [{"name": "check", "arguments": {}}] if turn == READING_TURNS + 1 else "Both are written."

    def _bash(self, command):
        return [{"name": "bash", "arguments": {"command": THOUGHT + command}}]

    def _writing(self, number):
        task, (fixed, retrieved, calls) = self._task, PROPOSALS[number]
        template, parent = (_SOLVER, "bm25") if task == "gsm8k" else (_CLASSIFIER, "few_shot")
        sizes = {"fixed": fixed * _FIXED_UNIT[task], "retrieved": retrieved * _RETRIEVED_UNIT[task]}
        files = {
            "harness.py": template.format(number=number, calls=calls, **sizes),
            "proposal.json": json.dumps({"parent": parent, "hypothesis": f"Other examples help: {sizes}."}),
        }
        writes = [
            f"printf %s {shlex.quote(text)} > proposals/p{number}/{name}" for name, text in files.items()
        ]
        return "\n".join([f"mkdir -p proposals/p{number}", *writes])
