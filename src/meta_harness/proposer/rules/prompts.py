"""Finds an app's prompts: the texts in its editable files that its traced calls carry."""

import heapq
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

from meta_harness.analysis.connection import Row
from meta_harness.core.config.task import AppConfig
from meta_harness.inputs.app_files import is_editable
from meta_harness.proposer import syntax
from meta_harness.proposer.rules.strings import PLAIN_SUFFIXES, String, rewritten, strings_of
from meta_harness.proposer.rules.template import Template, fixed_lines, squeezed
from meta_harness.records import Tree

_SHORTEST = 15
_SHARE_SENT = 0.6
_PHRASE = re.compile(r"[\w ]{10}")
_PHRASES = 40
_FILES_PARSED = 12


@dataclass(frozen=True)
class Prompt:
    path: str
    source: str
    """The whole file."""
    string: String
    template: Template

    def file_with(self, text: str) -> str | None:
        """The file with another text for this prompt, if it can be written there."""
        source = _unix(self.source)
        result = text if self.string.text == source else rewritten(self.path, source, self.string, text)
        if result and source != self.source:
            result = result.replace("\n", "\r\n")
        return result


def find_prompts(app: AppConfig, tree: Tree, steps: Sequence[Row], columns: Sequence[str]) -> list[Prompt]:
    """The likeliest first. `steps` are some trials' calls, in order; without them, files' names decide."""
    calls: dict[str, list[list[str]]] = defaultdict(list)
    for step in steps:
        calls[step["trial_id"]].append(_messages(step))
    trials = [[message for call in trial for message in call] for trial in calls.values()]
    last_calls = [trial[-1] for trial in calls.values()]
    if app.prompt:
        [path] = tree.files
        source = tree.text(path) or ""
        string = String(_unix(source), 0, len(_unix(source)), str)
        return [Prompt(path, source, string, Template(string, (), ["input", *columns]))]
    ranked = []
    for path, source in _sources(app, tree, _phrases(trials)):
        is_named = _is_named(path)
        if not (trials or (is_named and PurePosixPath(path).suffix.lower() in PLAIN_SUFFIXES)):
            continue
        for string in strings_of(path, _unix(source)):
            lines = fixed_lines(string.text)
            if (size := sum(map(len, lines))) < _SHORTEST:
                continue
            if 2 * len(sent := _carriers(lines, trials)) >= len(trials):
                # The last call is the one that answers, in an app that makes several.
                rank = 2 * len(_carriers(lines, last_calls)) >= len(trials), is_named, size
                ranked.append((rank, Prompt(path, source, string, Template(string, sent))))
    return [prompt for _, prompt in sorted(ranked, key=lambda pair: pair[0], reverse=True)]


def _unix(source: str) -> str:
    """A file with both kinds of line ending is left as it is."""
    return source.replace("\r\n", "\n") if source.count("\r\n") == source.count("\n") else source


def _sources(app: AppConfig, tree: Tree, phrases: Sequence[bytes]) -> Iterator[tuple[str, str]]:
    """The editable text files that hold the most of the phrases, or are named for prompts."""
    found = []
    for path, file in tree.files.items():
        if file.size <= syntax.MAX_SOURCE_BYTES and is_editable(app, path):
            data = tree.read(path)
            found.append((_is_named(path), sum(phrase in data for phrase in phrases), path))
    named = heapq.nlargest(_FILES_PARSED, found)
    matching = heapq.nlargest(_FILES_PARSED, found, key=lambda each: each[1])
    for path in sorted({path for is_named, hits, path in named + matching if is_named or hits}):
        if (source := tree.text(path)) is not None:
            yield path, source


def _is_named(path: str) -> bool:
    return "prompt" in path.lower()


def _phrases(trials: Sequence[Sequence[str]]) -> list[bytes]:
    """Pieces of what most trials send, by which to pass over most files of a large app unparsed."""
    texts = ["\n".join(messages) for messages in trials]
    pieces = dict.fromkeys(piece for text in texts[:3] for piece in _PHRASE.findall(text) if piece.strip())
    common = [piece for piece in pieces if 2 * sum(piece in text for text in texts) >= len(texts)]
    return [piece.encode() for piece in common[:: 1 + len(common) // _PHRASES]]


def _messages(step: Row) -> list[str]:
    texts = [step["input"] or ""]
    with suppress(ValueError, TypeError, KeyError):
        texts = [str(message["content"]) for message in json.loads(texts[0])] or texts
    with suppress(ValueError, TypeError, KeyError):
        texts.append(str(json.loads(step["detail"])["system"]))
    return [squeezed(text) for text in texts]


def _carriers(lines: Sequence[str], trials: Sequence[Sequence[str]]) -> list[str]:
    """Of each trial that sends most of these lines in one message, that message."""
    best = (max(messages, key=partial(_share, lines)) for messages in trials)
    return [message for message in best if _share(lines, message) >= _SHARE_SENT]


def _share(lines: Sequence[str], message: str) -> float:
    return sum(len(line) for line in lines if line in message) / sum(map(len, lines))
