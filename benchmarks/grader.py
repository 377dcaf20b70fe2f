"""How often the math grader accepts a restated reference, and another problem's different answer.

    python benchmarks/grader.py olympiadbench/problems.jsonl [--half tuning] [--misses]
    python benchmarks/grader.py gsm8k/test.jsonl

The restatements are text edits that keep the value. They share no code with the grader. Even rows are the
tuning half, whose misses may be read; odd rows are held out.
"""

import argparse
import asyncio
import json
import random
import re
import time
from collections import Counter
from decimal import Decimal
from pathlib import Path

from meta_harness.domains.math.data import given_answer, read_cell
from meta_harness.domains.math.grader import Grader

FRACTION = r"\\frac\{(\d+)\}\{(\d+)\}"
INTEGER = r"(?<![\w.^{])(?<![\^_] )\d+(?![\w.}%]| ?[\\!^(a-zA-Z])"
OTHERS = 3
REPLIES = (
    "So the result is **{a}**.",
    "**Final Answer:** {a}",
    "### Final Answer\n\n$$\n{bare}\n$$\n\nLet me know if anything is unclear!",
    "The answer is {a}, because each of the 2 cases was checked.",
    "Step 1 gives \\boxed{{987654}}.\n\n**Final answer:** $\\boxed{{{bare}}}$",
    "Thus we get \\(\\boxed{{{bare}}}\\).\n\n**Answer:** {a}",
)
HEDGES = (
    "**{a}** or **987654**",
    "It is 987654 or **{a}**.",
    "The answer is {a}. It could also be 987654.",
    "Answer: 987654\nAnswer: {a}",
    "The answer is not {a}.",
    "$\\boxed{{{bare}}}$ or 987654",
)


def split(text, marks):
    """Cuts before each mark that is outside all brackets."""
    parts, depth = [""], 0
    for token in re.findall(r"\\[a-zA-Z]+|.", text, re.DOTALL):
        depth += (token in ("(", "[", "{", r"\lfloor", r"\lceil")) - (
            token in (")", "]", "}", r"\rfloor", r"\rceil")
        )
        if token in marks and not depth and parts[-1].strip():
            parts.append("")
        parts[-1] += token
    return parts


def items(text):
    return [part.strip(", ") for part in split(text, (",",))]


def each(change):
    return lambda text: ", ".join(map(change, items(text)))


def is_expression(item):
    return not re.search(r"[=<>,]|\\[lg]eq|\\cup|\\in\b", item)


def decimal(match):
    value = Decimal(match[1]) / Decimal(match[2])
    return f"{value:.8f}".rstrip("0").rstrip(".")


def reorder_terms(item):
    name, equals, value = item.rpartition("=")
    terms = [term.strip() for term in split(value, ("+", "-"))]
    if len(terms) < 2 or not is_expression(value):
        return item
    signed = [term if term[0] in "+-" else f"+{term}" for term in reversed(terms)]
    return name + equals + "".join(signed).removeprefix("+")


def rename(item):
    if is_expression(item):
        return f"{'y' if 'x' in item else 'x'} = {item}"
    return re.sub(r"^[a-zA-Z](\([a-z]\))? ?=", "", item)


def whole(pattern, replacement):
    return each(lambda item: re.sub(f"^(-?){pattern}$", replacement, item))


KINDS = {
    "fraction with a slash": lambda text: re.sub(FRACTION, r"(\1/\2)", text),
    "unreduced fraction": lambda text: re.sub(
        FRACTION, lambda m: rf"\dfrac{{{int(m[1]) * 3}}}{{{int(m[2]) * 3}}}", text
    ),
    "fraction as a decimal": lambda text: re.sub(FRACTION, decimal, text),
    "decimal as a fraction": whole(
        r"(\d+)\.(\d+)", lambda m: rf"{m[1]}\frac{{{m[2]}{m[3]}}}{{{10 ** len(m[3])}}}"
    ),
    "root as a power": lambda text: re.sub(r"\\sqrt\{(\d+)\}", r"(\1^{1/2})", text),
    "factor under the root": lambda text: re.sub(
        r"(\d+) ?\\sqrt\{(\d+)\}", lambda m: rf"\sqrt{{{int(m[1]) ** 2 * int(m[2])}}}", text
    ),
    "root as a decimal": whole(
        r"(\d*) ?\\sqrt\{(\d+)\}", lambda m: f"{m[1]}{int(m[2] or 1) * int(m[3]) ** 0.5:.8f}"
    ),
    "integer as a decimal": lambda text: re.sub(INTEGER, r"\g<0>.0", text),
    "integer as a root": whole(r"(\d+)", lambda m: rf"{m[1]}\sqrt{{{int(m[2]) ** 2}}}"),
    "thousands": whole(r"(\d{4,})", lambda m: m[1] + f"{int(m[2]):,}".replace(",", "{,}")),
    "reordered terms": each(reorder_terms),
    "reordered list": lambda text: ", ".join(reversed(items(text))),
    "list in words": lambda text: r" \text{ or } ".join(items(text)),
    "spacing": lambda text: re.sub(r"(?<=[\d}]) ?(?=[+\-]|\\[a-z]|[a-z])", r" \\, ", text),
    "explicit product": lambda text: re.sub(r"(?<=\d) ?(?=[a-z]|\\sqrt|\\pi)", r" \\cdot ", text),
    "degrees": lambda text: re.sub(r"\^\{?\\circ\}?", r"\\text{ degrees}", text),
    "name added or removed": each(rename),
}


def plain(reference):
    return reference.replace("$", "").strip().rstrip(".")


def restatements(reference):
    text = plain(reference)
    changed = {kind: change(text) for kind, change in KINDS.items()}
    unchanged = (text, ", ".join(items(text)))
    return {kind: answer for kind, answer in changed.items() if answer not in unchanged}


def spelling(reference):
    """Equal for references that are plainly the same answer, which are no test of a false accept."""
    values = (
        re.sub(r"\s|\^\{?\\circ\}?|\\left|\\right", "", each.split("=")[-1])
        for each in items(plain(reference))
    )
    return sorted(values)


def near_misses(reference):
    text = plain(reference)
    bumped = re.sub(r"\d+(?=\D*$)", lambda m: str(int(m[0]) + 1), text, count=1)
    return [answer for answer in (bumped, f"{text}, 987654") if answer != text]


def replies(templates, reference):
    bare = plain(reference)
    written = bare if re.fullmatch(r"-?\d+", bare) else f"${bare}$"
    return [template.format(a=written, bare=bare) for template in templates]


async def measure(grader, references, solutions, show):
    rng, tried, passed = random.Random(0), Counter(), Counter()

    def count(kind, accepted):
        tried[kind] += 1
        passed[kind] += accepted

    async def check(kind, reference, answer, wanted):
        read = given_answer(answer)
        accepted = (
            readable.get(reference, True) and bool(read) and await grader.compare(reference, read) == "yes"
        )
        if show and accepted != wanted:
            print(f"  {kind}: {reference}   |   {answer[-150:]!r}   |   {read[-60:]!r}")
        count(kind, accepted)
        return accepted

    readable = {reference: grader.is_readable(reference) for reference in references}
    for reference in references:
        count("READABLE references", readable[reference])
        results = [await check(kind, reference, each, True) for kind, each in restatements(reference).items()]
        count("REFERENCES with every restatement accepted", bool(results) and all(results))
        for accepted in results:
            count("RESTATEMENTS", accepted)
        for other in rng.sample(
            [each for each in references if spelling(each) != spelling(reference)], OTHERS
        ):
            await check("OTHER problems' answers", reference, other, False)
        for answer in near_misses(reference):
            await check("NEAR misses", reference, answer, False)
        for reply in replies(REPLIES, reference):
            await check("REPLIES in Markdown", reference, reply, True)
        for reply in replies(HEDGES, reference):
            await check("HEDGED replies", reference, reply, False)
    for reference, solution in zip(references, solutions, strict=False):
        await check("SOLUTIONS, unmarked, for the next number", near_misses(reference)[0], solution, False)
        await check("SOLUTIONS, unmarked", reference, solution, True)
    for kind in sorted(tried):
        print(f"{kind:45}{passed[kind]:6} of {tried[kind]:5}  {passed[kind] / tried[kind]:7.2%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--half", choices=["tuning", "held-out"])
    parser.add_argument("--misses", action="store_true", help="print the misses of the tuning half")
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.problems.read_text(encoding="utf-8").splitlines()]
    cells = [read_cell(row.get("answer") or json.dumps(row["final_answer"])) for row in rows]
    references = [cell.answer for cell in cells]
    # GSM8K's are by people, and end in a sentence with the answer once the `####` line is gone.
    solutions = [cell.solution for cell in cells] if "answer" in rows[0] else []
    grader = Grader()
    for start, half in enumerate(["tuning", "held-out"]):
        if options.half in (None, half):
            started = time.monotonic()
            print(f"\nThe {half} half")
            asyncio.run(
                measure(
                    grader, references[start::2], solutions[start::2], options.misses and half == "tuning"
                )
            )
            print(f"{time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
