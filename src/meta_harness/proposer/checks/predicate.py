"""Whether a proposal's filter picks out the search inputs more, or less, than inputs from elsewhere."""

import json
from collections.abc import Iterable

from meta_harness.errors import RequestError
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.proposer import syntax
from meta_harness.proposer.tools.capture import capture
from meta_harness.sandbox import Command, Sandbox

MAX_GAP = 0.2
_TIMEOUT_S = 60.0
_PROGRAM = """
import json, math, re, string, sys
job = json.loads(sys.stdin.buffer.read())
code = compile(job["predicate"], "predicate", "eval")
def mark(text):
    try:
        return "1" if eval(code, {"text": text, "re": re, "math": math, "string": string}) else "0"
    except Exception:
        return "e"
print("".join(map(mark, job["texts"])))
"""
_BROKEN = (
    "`predicate` must be one quick Python expression over `text` that works on every input; `re` is at hand."
)


async def predicate_problems(sandbox: Sandbox, predicate: str, datasets: Iterable[Dataset]) -> list[str]:
    """Nothing that the predicate prints or raises is passed on, since it has seen held-out inputs."""
    try:
        syntax.parse(f"({predicate}\n)")
    except RequestError:
        return [_BROKEN]
    comparisons = [
        ([sample.input for sample in dataset.splits["search"]], [sample.input for sample in samples])
        for dataset in datasets
        for split, samples in dataset.splits.items()
        if split.startswith("ood:")
    ]
    if not comparisons:
        return []
    # Sorted together, so that the predicate cannot tell a text's split from its place.
    texts = sorted({text for comparison in comparisons for side in comparison for text in side})
    result = await capture(
        sandbox,
        Command((sandbox.python, "-s", "-S", "-c", _PROGRAM), env={"PYTHONHASHSEED": "0"}),
        json.dumps({"predicate": predicate, "texts": texts}),
        timeout_s=_TIMEOUT_S,
        limit=2 * len(texts) + 64,
    )
    if result.exit_status != 0 or len(printed := result.stdout.strip()) != len(texts):
        return [_BROKEN]
    marks = dict(zip(texts, printed, strict=True))
    if any(marks[text] not in "01" for search, _ in comparisons for text in search):
        return [_BROKEN]

    def support(side: list[str]) -> float:
        return sum(marks[text] == "1" for text in side) / len(side)

    gap = round(max(abs(support(search) - support(ood)) for search, ood in comparisons), 9)
    if gap < MAX_GAP:
        return []
    return [
        f"The predicate's support differs by {gap:.2f} between search and out-of-distribution inputs; "
        f"the gap must stay under {MAX_GAP}. It picks out a quirk of this data: filter on something general."
    ]
