"""Shares the best candidate's failures among the proposers that work at once."""

from collections.abc import Callable

from meta_harness.analysis.connection import Row
from meta_harness.core.text import counted

_GROUPS_LISTED, _SAMPLES_LISTED, _SIGNATURE_CHARS = 6, 8, 200
_GROUPS = """
select candidate, cause, signature, sample_ids
from failure_groups
where candidate = (select candidate from leaderboard order by rank limit 1)
order by n desc, cause, signature
"""


def assignments(sql: Callable[[str], list[Row]], count: int) -> list[str]:
    """What to tell each proposer. `sql` reads their tables, so this shows nothing that `sees` withholds."""
    if count == 1:
        return [""]
    shares = share_out(sql(_GROUPS), count)
    return [_text(number, count, share) for number, share in enumerate(shares, 1)]


def share_out(groups: list[Row], count: int) -> list[list[Row]]:
    """Largest first, each group goes to whoever has the fewest samples. Where there are too few, they split.

    A sample that is in several groups counts for the smallest, which says most about it.
    """
    taken: set[str] = set()
    distinct: list[Row] = []
    for group in reversed(groups):
        if own := [each for each in group["sample_ids"] if each not in taken]:
            distinct.insert(0, group | {"sample_ids": own})
            taken.update(own)
    while len(distinct) < min(count, len(taken)):
        distinct.remove(largest := max(distinct, key=_size))
        distinct += [largest | {"sample_ids": largest["sample_ids"][start::2]} for start in (0, 1)]
    shares: list[list[Row]] = [[] for _ in range(count)]
    for group in sorted(distinct, key=_size, reverse=True):
        min(shares, key=lambda share: sum(map(_size, share))).append(group)
    return shares


def _size(group: Row) -> int:
    return len(group["sample_ids"])


def _text(number: int, count: int, share: list[Row]) -> str:
    opening = (
        f"# Your part\n\nYou are proposer {number} of {count}, who work at the same time and share this "
        "iteration's money and allowances. Each has a folder and notes of its own. Edits that fix different "
        "samples may be merged afterwards, so leave alone the lines that your change does not need.\n\n"
    )
    if not share:
        return f"{opening}List {count} different ideas, the most promising first, and take number {number}.\n"
    listed = "".join(
        f"- {group['cause']} {(group['signature'] or '')[:_SIGNATURE_CHARS]!r}: "
        f"{counted(_size(group), 'sample')}, such as {', '.join(group['sample_ids'][:_SAMPLES_LISTED])}\n"
        for group in share[:_GROUPS_LISTED]
    )
    return (
        f"{opening}Work on these failures of {share[0]['candidate']}; the others have the rest.\n\n{listed}"
    )
