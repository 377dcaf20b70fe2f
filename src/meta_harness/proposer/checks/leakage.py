"""Finds search samples in a proposal. Text that the train split, a label or the parent has is allowed."""

import ast
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise

from meta_harness.core.media import names_in
from meta_harness.inputs.datasets.spool import Spool
from meta_harness.records import Sample, fetch

# Scripts written without spaces count each character as a word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_HEX = re.compile(r"[0-9a-f]{8,}")
_SEPARATORS = ",;:=|\t"
_QUOTED = r'"(?:[^"\\\n]|\\.)*+"?'
_JSON_SCALAR = re.compile(rf"{_QUOTED}|-?\d[\d.]*")
_FIELD = re.compile(rf'{_QUOTED}|[^"{_SEPARATORS}\x00-\x1f\ufffd]+')
_QUOTE_WORDS = 12
_WHOLE_WORDS = 6
_WHOLE_BYTES = 24
_FRAGMENT_WORDS = 3
_ANSWER_CHARS = 4
_ANSWER_RUN = 20
# Shorter matches happen by chance, so it takes this many samples to call them a table.
_MANY_SHORT = 3
_MANY_FRAGMENTS = 8

Words = tuple[str, ...]


def _words(text: str) -> Words:
    return tuple(_WORD.findall(text.casefold()))


def _parts(text: str) -> list[str]:
    """The keys and values of an input that is a JSON object, as an app's row is. Any other is one part."""
    return list(map(_unescaped, _JSON_SCALAR.findall(text))) if text.startswith(('{"', '[{"')) else [text]


def _input_words(sample: Sample) -> Words:
    return _words(" ".join(_parts(sample.input)))


def _spaced(words: Words) -> str:
    return f" {' '.join(words)} "


def _windows(words: Words, size: int) -> Iterable[Words]:
    return zip(*(words[start:] for start in range(size)), strict=False) if size else [()]


def _literal(node: ast.AST | None) -> str | None:
    if not isinstance(node, ast.Constant):
        return None
    if isinstance(node.value, bytes):
        return node.value.decode(errors="replace")
    return str(node.value) if type(node.value) in (str, int, float) else None


class Text:
    """The words of a proposal's changed files, as written (comments too) and as their literals decode."""

    def __init__(self) -> None:
        self.words: Words = ()
        self.literals: list[Words] = []
        self.lines: set[Words] = set()
        """Each literal, and each line of one."""
        self.pairs: set[tuple[Words, Words]] = set()
        """Literals that may be a key and its value."""

    def add_code(self, source: str, tree: ast.Module) -> None:
        nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        nodes.sort(key=lambda node: (node.lineno, node.col_offset))
        self._add(source, [text for node in nodes if (text := _literal(node)) is not None])
        self.pairs |= _pairs(tree)

    def add_data(self, data: bytes) -> None:
        """Any other file. Its literals are its JSON strings if it is JSON, and else its fields."""
        text = data_text(data)
        if text.lstrip().startswith(("[", "{")) and (found := _JSON_SCALAR.findall(text)):
            fields = list(map(_unescaped, found))
        else:
            fields = [_unescaped(field) for field in _FIELD.findall(text) if field.strip()]
        self.pairs.update(pairwise(self._add(text, fields)))
        for line in text.splitlines():
            # An unquoted input may hold commas itself.
            at = max(map(line.rfind, _SEPARATORS))
            key, value = _words(line[: max(at, 0)]), _words(line[at + 1 :])
            self.lines |= {_words(line), key}
            self.pairs.add((key, value))

    def _add(self, written: str, texts: list[str]) -> list[Words]:
        literals = [_words(text) for text in texts]
        self.literals += literals
        self.lines |= {_words(line) for text in texts for line in text.splitlines()} | set(literals)
        self.words += (*_words(written), "", *(word for literal in literals for word in literal), "")
        return literals


def data_text(data: bytes) -> str:
    """The text in a file of any kind. Without its zero bytes, Latin text in UTF-16 reads too."""
    return data.replace(b"\0", b"").decode("utf-8-sig", errors="replace")


def _unescaped(field: str) -> str:
    try:
        return str(json.loads(field, strict=False)) if field.startswith('"') else field
    except ValueError:
        return field


class Leakage:
    """The search split, ready to be looked for."""

    def __init__(self, search: Sequence[Sample], train: Sequence[Sample], free: Iterable[str]) -> None:
        self._search, self._train, self._free = search, train, list(free)
        spool = Spool()
        self._spaced = [spool.keep(" ".join(_input_words(sample))) for sample in search]

    def _with_words(self) -> Iterator[tuple[Sample, Words]]:
        for sample, spaced in zip(self._search, self._spaced, strict=True):
            yield sample, tuple(fetch(spaced).split())

    @cached_property
    def _known(self) -> str:
        texts = chain(self._free, (sample.target for sample in self._train))
        return "|".join(map(_spaced, chain(map(_words, texts), map(_input_words, self._train))))

    @cached_property
    def _digests(self) -> dict[str, str]:
        taught = {name for sample in self._train for name in names_in(sample.input)}
        files = {
            name[:8]: sample.sample_id
            for sample in self._search
            for name in names_in(sample.input)
            if name not in taught
        }
        return files | {
            hashlib.new(kind, text.encode(), usedforsecurity=False).hexdigest()[:8]: sample.sample_id
            for sample in self._search
            for text in {sample.input, sample.input.strip(), sample.input.strip().lower()}
            for kind in ("md5", "sha1", "sha256")
        }

    def problems(self, text: Text, parent: Text, where: str = "The source") -> list[str]:
        """`parent` is the same files before the change. Messages name samples by id and never quote them."""
        inherited = _spaced(parent.words)
        findings = {
            "the input of": self._inputs(text, inherited),
            "the id or a hash of": self._identifiers(text, inherited),
            "the answers of": self._answers(text, inherited),
        }
        return [
            f"{where} holds {what} {len(ids)} search sample{'s' * (len(ids) > 1)} "
            f"({', '.join(sorted(ids)[:3])}{', …' * (len(ids) > 3)}). Remove that, from comments too: "
            "a candidate must work on inputs that it has not seen. Train rows and label names are allowed."
            for what, ids in findings.items()
            if ids
        ]

    def _is_new(self, words: Words, inherited: str) -> bool:
        return (spaced := _spaced(words)) not in inherited and spaced not in self._known

    def _inputs(self, text: Text, inherited: str) -> set[str]:
        quoted = self._owners(set(_windows(text.words, _QUOTE_WORDS)), inherited)
        sizes = range(_WHOLE_WORDS, _QUOTE_WORDS)
        passages = {window for size in sizes for window in _windows(text.words, size)}
        columns = (
            _words(part)
            for sample in self._search
            for part in _parts(sample.input)[1:]
            if len(part.encode()) >= _WHOLE_BYTES
        )
        quoted |= self._owners(passages.intersection(columns), inherited)
        short = {}
        for sample, words in self._with_words():
            if words and (words in passages or words in text.lines) and self._is_new(words, inherited):
                telling = len(words) >= _WHOLE_WORDS and len(sample.input.encode()) >= _WHOLE_BYTES
                if telling or (
                    len(words) >= _FRAGMENT_WORDS and (words, _words(sample.target)) in text.pairs
                ):
                    quoted.add(sample.sample_id)
                # A bare number is more likely a constant than an input.
                elif not "".join(words).isdigit() or len("".join(words)) >= _ANSWER_CHARS:
                    short[words] = sample.sample_id
        # A literal may be cut in mid-word, as by `query[:30]`.
        cuts = {
            cut
            for line in text.lines
            for cut in (line, line[:-1])
            if _FRAGMENT_WORDS <= len(cut) < _QUOTE_WORDS
        }
        fragments = self._owners(cuts, inherited)
        return (
            quoted
            | (set(short.values()) if len(short) >= _MANY_SHORT else set())
            | (fragments if len(fragments) >= _MANY_FRAGMENTS else set())
        )

    def _owners(self, phrases: set[Words], inherited: str) -> set[str]:
        """The samples that are alone in holding one of the phrases. A shared phrase is the task's wording."""
        sizes: dict[Words, set[int]] = defaultdict(set)
        for phrase in phrases:
            sizes[phrase[:_FRAGMENT_WORDS]].add(len(phrase))
        holders: dict[Words, dict[int, str]] = defaultdict(dict)
        for sample, words in self._with_words() if phrases else ():
            if sizes.keys().isdisjoint(_windows(words, _FRAGMENT_WORDS)):
                continue
            key = hash(words)
            for start, opening in enumerate(_windows(words, _FRAGMENT_WORDS)):
                for size in sizes.get(opening, ()):
                    if (phrase := words[start : start + size]) in phrases and len(holders[phrase]) < 2:
                        holders[phrase][key] = sample.sample_id
        owners: set[str] = set()
        for phrase, inputs in holders.items():
            if (
                len(inputs) == 1
                and not owners.issuperset(inputs.values())
                and self._is_new(phrase, inherited)
            ):
                owners.update(inputs.values())
        return owners

    def _identifiers(self, text: Text, inherited: str) -> set[str]:
        hexes = {word for word in set(_HEX.findall(" ".join(text.words))) if word not in inherited}
        if not hexes:
            return set()
        ids = {sample.sample_id for sample in self._search if sample.sample_id in hexes}
        return ids | {self._digests[word[:8]] for word in hexes if word[:8] in self._digests}

    def _answers(self, text: Text, inherited: str) -> set[str]:
        """Answers that belong to one sample each, or a run of answers in the split's own order."""
        # An answer that the text does not have is not kept in memory.
        distinct, targets = set(), list[Words | None]()
        holders: dict[Words, str] = {}
        for sample in self._search:
            distinct.add(hash(target := _words(sample.target)))
            targets.append(target if target in text.lines else None)
            if target in text.lines:
                holders.setdefault(target, sample.sample_id)
        # Where answers recur they are labels, whether or not the train split has them.
        if len(distinct) > len(targets) / 2:
            new = [each for each in holders if _is_telling(each) and self._is_new(each, inherited)]
            if len(new) >= _MANY_SHORT:
                return {holders[each] for each in new}
        runs = {tuple(text.literals[at : at + _ANSWER_RUN]) for at in range(len(text.literals))}
        for start in range(len(targets) - _ANSWER_RUN + 1):
            run = tuple(targets[start : start + _ANSWER_RUN])
            if run in runs and 1 < len(set(run)) < _ANSWER_RUN:
                return {sample.sample_id for sample in self._search[start : start + _ANSWER_RUN]}
        return set()


def quoted_samples(samples: Sequence[Sample], files: Collection[bytes]) -> set[str]:
    """The ids of the samples whose input the files hold: a whole column, a long passage, or an image's name.

    It errs towards finding one. A phrase that different inputs share is the task's wording, and is none.
    """
    text = Text()
    for data in files:
        text.add_data(data)
    words = text.words + _words(" ".join(re.sub(r"\\[nrt]", " ", data_text(data)) for data in files))
    starts: dict[Words, list[int]] = defaultdict(list)
    for start, pair in enumerate(pairwise(words)):
        starts[pair].append(start)
    holders: dict[Words, dict[Words, list[str]]] = defaultdict(lambda: defaultdict(list))
    quoted = set()
    for sample in samples:
        parts, whole = set(map(_words, _parts(sample.input))), _input_words(sample)
        for phrase in {w for part in parts for w in _windows(part, min(len(part), _QUOTE_WORDS))}:
            if any(words[at : at + len(phrase)] == phrase for at in starts.get(phrase[:2], ())):
                holders[phrase][whole].append(sample.sample_id)
                quoted |= {sample.sample_id} if phrase == whole else set()
        if whole in text.lines:
            quoted.add(sample.sample_id)
    owned = (ids for inputs in holders.values() if len(inputs) == 1 for ids in inputs.values())
    return quoted.union(*owned)


def _is_telling(answer: Words) -> bool:
    """Round numbers and powers of two are the constants of any program."""
    plain = "".join(answer)
    if plain.isdecimal() and len(plain) < 10 and (plain.endswith("00") or int(plain).bit_count() == 1):
        return False
    return len(plain) >= _ANSWER_CHARS


def _pairs(tree: ast.Module) -> set[tuple[Words, Words]]:
    """Literals that stand as a key and its value, or side by side in a pair."""
    pairs: list[tuple[ast.AST | None, ast.AST | None]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict):
            pairs += zip(node.keys, node.values, strict=True)
        elif isinstance(node, ast.Tuple | ast.List) and len(node.elts) == 2:
            pairs += pairwise(node.elts)
    return {(_words(_literal(key) or ""), _words(_literal(value) or "")) for key, value in pairs}
