"""Finds the one answer in a reply written for a person, with Markdown, and with prose around it.

Nothing here sees the reference, so a reply cannot gain by offering several answers.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

_LONGEST_SENTENCE = 2000
_READ_CHARS = 30_000
"""So much of the end of a reply is read."""
_MOST_JSON_STARTS = 200


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![\\\w])(?:{pattern})(?!\w)", re.IGNORECASE)


DOUBT = _words(
    r"maybe|perhaps|possibly|probably|might|(?:may|could|can) (?:also|be)|could also|unsure|uncertain|unclear"
    r"|not (?:sure|certain)|guess|depending|alternatively|(?:don't|do not) (?:think|know|believe)"
    r"|(?:is|was|be) (?:wrong|incorrect)|(?:is not|isn't) (?:right|correct|it|the \w+)|可能|也许"
)
SCALE = _words(
    r"(?:hundred|thousand|[a-z]+illion|dozen|percent|squared|cubed|factorial|half|halves|third|quarter"
    r"|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|[a-z]+teen|[a-z]+tie|hundred|thousand|[a-z]+illion)th)s?"
)
"""Words after a number that change it."""
_OR = re.compile(r"\bor\b|或", re.IGNORECASE)
_ALTERNATIVE = _words(r"^\W*(?:or|wait|actually|no)|instead|otherwise|would be|also (?:possible|valid|fits)")
_CORRECTION = _words(r"wait|actually|mistake|correction|recheck")
_DENIED = re.compile(
    r"(?:\b(?:not|never|cannot|neither|nor|than|except|between)|n't|^\W*(?:over|under|above|below)"
    r"|(?:^\W*|\b(?:is|are|be) )at (?:least|most))"
    r"(?: (?:be|equal|to|about|exactly|an?|the))*[\s*`$\"']*$|不是$",
    re.IGNORECASE,
)
_EXPLANATION = re.compile(
    r",? (?:because|since|which|where|for (?:all|every|any))\b|, as\b| [—–] | \((?=[^()\\]*[a-z]{3} [^()]*\))"
)

# Each branch starts with a plain character, which lets `re` skip to the next of them.
_BOX_OR_BRACE = re.compile(r"\\((?:boxed|fbox)\s*\{)|\\.|\{|\}", re.DOTALL)
_FENCE = re.compile(r"^[ \t]*(?:```|~~~)[\w+-]*[ \t]*$", re.MULTILINE)
_DISPLAY = re.compile(r"\$\$[^$]{1,2000}\$\$|(?<!\\)\\\[.{1,2000}?\\\]", re.DOTALL)
# `- \frac{1}{2}` and `> 5` are formulas.
_LINE_START = re.compile(
    r"^(?:[\s✅✔👉➡\ufe0f]|#{1,6}\s|[*•]\s|\d{1,2}[.)]\s+(?=\S)"
    r"|[-+>]\s+(?=[$*`\"]|\\[(\[]|\\boxed|[^\W\d]{2}|[a-zA-Z] ?=))+"
)
_SENTENCE_END = re.compile(
    r"(?:(?<=[.!?])(?<![ap]\.m\.)|(?<=[.!?]\*\*))\s+(?=[*(]*[A-Z][a-z ,']|\*\*)|(?<=。)"
)
_EMPHASIS = re.compile(r"(?<![\w)*])(\*{1,3}|_{1,2}|`{1,3})(?=[^\s*_`])(.+?)(?<=\S)\1(?![\w*])", re.ASCII)
_STEP = re.compile(r"\b(?:step|case|part|method|option) \d+\b", re.IGNORECASE)


def _marker(nouns: str) -> re.Pattern[str]:
    return re.compile(
        r"(?<!if the )(?<!whether the )(?<![a-z])(?P<final>final |最终)?"
        rf"(?:(?:{nouns})(?:[*_\"]*\s*[:：]|[*_]* (?:is|are)\b:?)|答案[是为]?[:：]?)"
        rf"|^[*_]*(?P<heading>final )?(?:{nouns})[*_]*$",
        re.IGNORECASE,
    )


_ANSWER = _marker("answers?")
_LABEL = _marker("answer|label|category|class|classification|intent|sentiment|topic|verdict|result|output")
_MATH = (
    r"\$\$.+?\$\$|\\\[.+?\\\]|\\\(.+?\\\)"
    r"|(?<!\\)\$(?:\\text\w*\s*\{[^{}]*\}|\\[a-zA-Z]++|\\.|(?![a-zA-Z]{3,} [a-z]{2})[^$\\])++\$(?!\d)"
)
_WORD = (
    r"(?<![\\\w^{+])(?!(?:sqrt|sin|cos|tan|log|exp|mod|inf)\b)"
    r"(?:[a-z]+['’][a-z]+|[a-z]+(?:-[a-z]{2,})+|[a-z]{3,}+|i[sntf]|o[fnr]|[tsnd]o|[bwh]e|a[tsn]|[bm]y|u[ps]"
    r"|[ai](?= [a-z]{3}))(?![\w^(]| ?\+)|[\u3400-\u9fff]+|(?<= )\((?=[\d.$]+ [a-z]{3,} )"
)
_TOKEN = re.compile(
    rf"(?P<math>{_MATH})|\\(?:text|math|mbox|operatorname|begin|end)\w*\s*\{{[^{{}}]*\}}|(?P<word>{_WORD})",
    re.IGNORECASE | re.ASCII,
)


class _Value(NamedTuple):
    text: str
    start: int
    end: int


def boxes(text: str) -> list[str]:
    """What each closed, outermost `\\boxed{}` holds."""
    return [box.text for box in _boxes(text)]


def stated_value(reply: str, *, last_box: bool = False) -> str | None:
    """The number or formula that a reply gives as its answer. Several come back as a list, with commas.

    Empty if the reply doubts or denies its answer, and None if it states none. Boxes that a "final answer"
    follows are working, and with `last_box` so are all before the last sentence that has one.
    """
    sentences = _sentences(reply)
    if not (found := _boxed(sentences, last_box) or _marked(sentences) or _concluded(sentences)):
        return None
    at, values = found
    if not values or _is_doubted(sentences, at):
        return ""
    for later in sentences[at + 1 :]:
        if DOUBT.search(later) or _ALTERNATIVE.search(later):
            values += _values(later)
    return ", ".join(dict.fromkeys(values))


def stated_text(reply: str, key: Callable[[str], str], known: Collection[str] = ()) -> str | None:
    """The `key` of the one short text that a reply gives as its answer, if there is just one.

    `known` holds the keys of all possible answers, if they are known.
    """
    sentences = _sentences(reply)
    marked = [(at, text) for at, _, text in _statements(sentences, _LABEL)]
    emphasised = [(at, text) for at, sentence in enumerate(sentences) for text in _emphasised(sentence)]
    fenced = _FENCE.split(reply)[1:-1:2]
    alone = list(enumerate(sentences)) if known or len(sentences) == 1 else []

    def keys(text: str) -> list[str]:
        if known:
            forms = [text, *_emphasised(text)[:1], _without_reason(text)]
            return [key(form) for form in forms if key(form) in known][:1]
        return [key(form) for form in _emphasised(text) or [text]]

    if fenced and not known:
        blocks = {key(block) for block in fenced}
        return blocks.pop() if len(blocks) == 1 and not any(map(DOUBT.search, sentences)) else None
    for places in (marked, emphasised + alone if known else emphasised, alone):
        if found := [(at, each) for at, text in places for each in keys(text)]:
            break
    if len({each for _, each in found}) != 1:
        return None
    at, answer = found[-1]
    others = set(known) - {answer}
    for place, sentence in enumerate(sentences):
        before, given, after = key(_plain(sentence)).partition(answer) if answer else ("", "", "")
        rest = f"{before} {after}"
        hedges = DOUBT.search(rest) or _ALTERNATIVE.search(rest)
        if place == at:
            claim = f"{before} {_without_reason(f'_{after}')[1:]}"
            if hedges or _DENIED.search(before) or _OR.search(claim) or after.endswith("?"):
                return None
            if _mentions(claim, others) or (not known and re.match(r" ?(?:[,/&;]|and\b) ?\w+$", after)):
                return None
        elif key(sentence) in others or (hedges and (_mentions(rest, others) if known else not given)):
            return None
    return answer


def json_values(reply: str) -> list[Any]:
    """The different objects and lists in a reply, outermost only."""
    decoder, opening = json.JSONDecoder(parse_constant=str), re.compile(r'\{\s*"|\[')
    found: list[Any] = []
    at = 0
    for _ in range(_MOST_JSON_STARTS):
        if not (start := opening.search(reply, at)):
            return found
        try:
            value, at = decoder.raw_decode(reply, start.start())
            found += [] if value in found else [value]
        except json.JSONDecodeError as error:
            at = max(error.pos, start.end())
        except (RecursionError, ValueError):
            break
    return []


def _boxes(text: str) -> Iterator[_Value]:
    depth, start, inner = 0, 0, 0
    for mark in _BOX_OR_BRACE.finditer(text):
        if not depth:
            depth, start, inner = int(bool(mark[1])), mark.start(), mark.end()
        elif mark[1] or mark[0] == "{":
            depth += 1
        elif mark[0] == "}":
            depth -= 1
            if not depth and (content := text[inner : mark.start()].strip()):
                yield _Value(content, start, mark.end())


def _sentences(reply: str) -> list[str]:
    """Without fences and the marks of headings, quotes and lists. A box or a display formula is never cut."""
    pieces, at = [], 0
    for box in _boxes(reply):
        pieces += [reply[at : box.start], f"\\boxed{{{' '.join(box.text.split())}}}"]
        at = box.end
    text = _DISPLAY.sub(lambda formula: " ".join(formula[0].split()), "".join([*pieces, reply[at:]]))
    sentences: list[str] = []
    for line in _FENCE.sub("", text).splitlines():
        line = _LINE_START.sub("", re.sub(r"^\s*####(?= *[-$]?[\d\\][^a-zA-Z]*$)", "Answer:", line))
        # After emphasis or a formula, `!` is no factorial.
        line = re.sub(r"(?:(?<=[*`$])|(?<=\\\)))!", ".", line)
        for at, part in enumerate(_SENTENCE_END.split(line)):
            if at and any(sentences[-1].count(mark) % 2 for mark in ("**", "`")):
                sentences[-1] += f" {part}"
            else:
                sentences.append(part)
    filled = [each.strip()[-_LONGEST_SENTENCE:] for each in sentences if each.strip(" \t-*_=|")]
    count = sum(total <= _READ_CHARS for total in accumulate(map(len, reversed(filled))))
    return filled[len(filled) - count :]


def _emphasised(text: str) -> list[str]:
    """Without headings, such as `**Reason:**`."""
    return [
        match[2]
        for match in _EMPHASIS.finditer(text)
        if not (match[2].endswith(":") or text.startswith(":", match.end()))
    ]


def _plain(text: str) -> str:
    return _EMPHASIS.sub(r"\2", _EMPHASIS.sub(r"\2", text))


def _without_reason(text: str) -> str:
    return re.split(rf"{_EXPLANATION.pattern}|(?: -|:) (?=\S+ \S+ \S)| \((?=\S+ \S+ \S)", text)[0]


def _mentions(text: str, labels: Collection[str]) -> bool:
    return any(
        re.search(rf"(?<!\w){re.escape(label)}(?!\w)", text, re.ASCII) for label in labels if label in text
    )


def _statements(sentences: list[str], marker: re.Pattern[str]) -> Iterator[tuple[int, bool, str]]:
    """What follows each marker, on its line or the next: where, whether it is called final, and its text."""
    for at, sentence in enumerate(sentences):
        marks = list(marker.finditer(sentence))
        for mark, end in zip(marks, [*(each.start() for each in marks[1:]), None], strict=False):
            rest = sentence[mark.end() : end]
            # The emphasis that the marker opened.
            if sentence[: mark.end()].count("**") % 2:
                rest = rest.replace("**", "", 1)
            rest = re.sub(r"^[*_]+(?=\s|$)|\. I hope it is correct\.$", "", rest).strip()
            final = bool(mark["final"] or mark["heading"])
            if rest:
                yield at, final, rest
            elif end is None and at + 1 < len(sentences):
                below = at + 1 + (sentences[at + 1].endswith(":") and at + 2 < len(sentences))
                if not marker.search(sentences[below]):
                    yield below, final, sentences[below]


def _is_doubted(sentences: list[str], at: int) -> bool:
    sentence = _plain(sentences[at])
    lead = sentences[at - 1] if at and sentences[at - 1].endswith(":") else ""
    return bool(DOUBT.search(f"{lead} {sentence}") or re.search(r"^\W*or\b|\?\W*$", sentence, re.IGNORECASE))


def _boxed(sentences: list[str], last_box: bool) -> tuple[int, list[str]] | None:
    places = [at for at, sentence in enumerate(sentences) if boxes(sentence)]
    if not places:
        return None
    finals = [at for at, final, _ in _statements(sentences, _ANSWER) if final]
    if finals and finals[0] <= places[-1]:
        places = [at for at in places if at >= finals[0]]
    if last_box:
        places = [at for at in places if at in _run(sentences, places[-1])]
    values = []
    for at in places:
        sentence = sentences[at]
        in_sentence = list(_boxes(sentence))
        if last_box:
            gaps = [(other.start, sentence[one.end : other.start]) for one, other in pairwise(in_sentence)]
            cut = max((start for start, gap in gaps if re.search(r"\b(?:no|wait|so)\b", gap)), default=0)
            in_sentence = [box for box in in_sentence if box.start >= cut]
        for box in in_sentence:
            before = re.sub(r"(?:\\[(\[]|[\s$*])+$", " ", sentence[: box.start])
            after = re.sub(r"^(?:\\[)\]]|[\s$*])+", "", sentence[box.end :])
            if not _DENIED.search(before):
                values.append(box.text)
            if re.match(r"[,( ]*(?:\\text ?\{ ?)?or\b", after) and not boxes(after):
                values += _values(after) or [after]
            if re.search(r"\bor\b[ }]*$", before) and not boxes(before):
                values += [value.text for value in _spans(before)[-1:]]
    later = [text for at, final, text in _statements(sentences, _ANSWER) if final and at > places[-1]]
    return places[-1], values + [value for text in later for value in _values(text)]


def _marked(sentences: list[str]) -> tuple[int, list[str]] | None:
    statements = list(_statements(sentences, _ANSWER))
    if not statements:
        return None
    statements = [each for each in statements if each[1]] or statements
    valued = [(at, text) for at, _, text in statements if _spans(_plain(text))]
    if not valued:
        at, _, text = statements[-1]
        if (closing := _concluded(sentences)) and closing[0] > at:
            return closing
        return at, _emphasised(text) if not _OR.search(text) and _emphasised(text) else [text.rstrip(". ")]
    last = valued[-1][0]
    since = max((at for at in range(last + 1) if _CORRECTION.search(sentences[at])), default=0)
    values = [value for at, text in valued if at >= since for value in _values(text)]
    listed = [value for at in _run(sentences, last) if at > last for value in _values(sentences[at])]
    return last, values and values + listed


def _concluded(sentences: list[str]) -> tuple[int, list[str]] | None:
    """The last sentence that has a value, or an emphasised one that only a check follows."""
    plain = [_STEP.sub("", _plain(sentence)) for sentence in sentences]
    valued = [at for at, sentence in enumerate(plain) if _spans(sentence)]
    if not valued:
        return None
    strong = [at for at in valued if any(_spans(_STEP.sub("", each)) for each in _emphasised(sentences[at]))]
    at = valued[-1]
    explained = _words(r"check\w*|verif\w+|why|how|explanation|reasoning|breakdown|because|note|steps")
    if strong and any(map(explained.search, plain[strong[-1] + 1 : at + 1])):
        at = strong[-1]
    # A sentence with no end may have been cut off.
    closed = re.search(r"(?:[.!。]|\$|\\[)\]])$", plain[at]) or (
        len(sentences) > 1 and plain[at][:-1].isdigit()
    )
    if at not in strong and not closed:
        return None
    places = list(_run(sentences, at))
    # The same claim with another number is a second answer.
    places += [each for each in strong if re.split(r"\d+", plain[each]) == re.split(r"\d+", plain[at])]
    return at, [value for each in places for value in _values(_STEP.sub("", sentences[each]))]


def _run(sentences: list[str], at: int) -> range:
    """The sentence, with the neighbours that are items of one list with it."""

    def is_item(place: int) -> bool:
        text = _plain(sentences[place]) if 0 <= place < len(sentences) else "="
        words = [token["word"].lower() for token in _TOKEN.finditer(text) if token["word"]]
        is_working = "=" in re.sub(r"^\W*\w ?=(?=[^=a-zA-Z+]*$)", "", re.sub(r"\\[a-z]+", "", text))
        return not is_working and set(words) <= {"or", "and"} and bool(words or _spans(text))

    first = last = at
    while is_item(at) and is_item(first - 1):
        first -= 1
    while is_item(at) and is_item(last + 1):
        last += 1
    return range(first, last + 1)


def _spans(text: str) -> list[_Value]:
    """The formulas in a plain sentence: what lies between its words, and has a digit or is LaTeX."""
    words = [token for token in _TOKEN.finditer(text) if token["word"]]
    found = []
    for start, end in zip(
        [0, *(w.end() for w in words)], [*(w.start() for w in words), len(text)], strict=True
    ):
        piece = text[start:end].lstrip(" \t,;:=≈，：").rstrip(" \t.,;:?(。，-—–")
        if piece.count(")") + piece.count("]") > piece.count("(") + piece.count("["):
            piece = piece.removesuffix(")")
        piece = re.sub(r"(?<=\d)/$|^\((?=[^)\]]*$)", "", piece)
        if re.search(r"[\d\\$π√∞=^]", piece):
            start = text.index(piece, start)
            found.append(_Value(piece, start, start + len(piece)))
    return found


def _values(sentence: str) -> list[str]:
    """What a sentence gives as answers: its emphasised values, or else all, and those offered beside them."""
    text = _plain(sentence)
    spans = _spans(text)
    if not spans:
        return []
    reason = _EXPLANATION.search(text, spans[0].end)
    rest = text[reason.start() :] if reason else ""
    if not (_OR.search(rest) or any(_spans(each) and each in rest for each in _emphasised(sentence))):
        spans = [span for span in spans if span.start < len(text) - len(rest)]
    spans = [
        span for span in spans if not re.fullmatch(r"(?:\$|\\\() ?[a-zA-Z] ?(?:\$|\\\))", span.text)
    ] or spans
    gaps = [text[one.end : other.start] for one, other in pairwise([_Value("", 0, 0), *spans])]
    after = [*gaps[1:], text[spans[-1].end :]]
    if re.search(r"\bbetween\W*$", gaps[0]) or re.match(r"(?: \w+)?[ ,(]*or\b\D*$", after[-1]):
        return []
    kept = [at for at in range(len(spans)) if not _DENIED.search(" " * bool(at) + "x" * bool(at) + gaps[at])]
    strong = [
        (at, at + len(stressed))
        for match in _EMPHASIS.finditer(sentence)
        for stressed, at in [(_plain(match[2]), len(_plain(sentence[: match.start()])))]
    ]
    chosen = [at for at in kept if any(a < spans[at].end and spans[at].start < b for a, b in strong)] or kept
    linked = [at for at in chosen if re.search(r"\b(?:is|are|equals|be|total of):? $", gaps[at])]
    if len(chosen) > 1 and re.search(r"\d\D*= ?\S", text[spans[-2].start : spans[-1].end]) and not strong:
        # A calculation ends in its result.
        chosen = chosen[-1:] if "=" in text[spans[-2].end : spans[-1].end] else chosen
    elif len(linked) == 1 and len(strong) < 2:
        chosen = linked
    joins = [
        bool(re.fullmatch(r"[ ,]*(?:and|to)[ ,]*|(?:\W+\w+){0,3}\W+(?:or|else)\b.{0,20}| ?或者? ?", gap))
        for gap in gaps
    ]
    for at in [*kept, *reversed(kept)]:
        if (at - 1 in chosen and joins[at]) or (at + 1 in chosen and joins[at + 1]):
            chosen.append(at)
    values = []
    for at in sorted(set(chosen)):
        word = re.match(r" ([a-zA-Z]+)\b", after[at])
        is_whole = word and (SCALE.match(word[1]) or not after[at][word.end() :].strip(" .,()"))
        values.append(spans[at].text + (word[0] if word and is_whole and word[1] not in _LINKS else ""))
    return values


_LINKS = ("or", "and", "to", "more", "less", "is", "are")
