"""Limits on a whole process tree, kept without control groups, which need privileges."""

from meta_harness.sandbox.jail.tree import PAGE_BYTES, Member, Tree

_OWN_MEMORY = (b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:")


class Watchdog:
    """Kills as little as brings the tree back within its limits."""

    def __init__(self, tree: Tree, memory_bytes: int, max_tasks: int) -> None:
        self._tree = tree
        self._memory_bytes = memory_bytes
        self._max_tasks = max_tasks
        self._ceiling_bytes = 0
        self._previous: dict[int, Member] = {}

    def check(self) -> None:
        members = self._tree.members()
        self._limit_tasks(members)
        # Measuring walks every page table, so it waits until a cheap upper bound passes the limit.
        self._ceiling_bytes += sum(map(self._growth_bytes, members))
        self._previous = {member.pid: member for member in members}
        if min(self._ceiling_bytes, sum(member.resident_bytes for member in members)) > self._memory_bytes:
            self._limit_memory(members)

    def _growth_bytes(self, member: Member) -> int:
        """Copying a shared page shows only as a fault, and a huge page only in the resident size."""
        before = self._previous.get(member.pid)
        inherited = before or self._previous.get(member.parent)
        faults = member.faults - (before.faults if before else 0)
        grown = member.resident_bytes - (inherited.resident_bytes if inherited else 0)
        return max(faults * PAGE_BYTES, grown, 0)

    def _limit_memory(self, members: list[Member]) -> None:
        shares = {member: _share_bytes(member) for member in members}
        self._ceiling_bytes = sum(shares.values())
        if self._ceiling_bytes <= self._memory_bytes:
            return
        # Shares read while processes fork or exit count some pages twice, so only the lower reading stands.
        shares = {member: min(share, _share_bytes(member)) for member, share in shares.items()}
        excess = sum(shares.values()) - self._memory_bytes
        for member in sorted(members, key=lambda member: (shares[member], member.started), reverse=True):
            if excess <= 0:
                break
            member.kill()
            excess -= shares[member]

    def _limit_tasks(self, members: list[Member]) -> None:
        excess = sum(member.threads for member in members) - self._max_tasks
        if excess <= 0:
            return
        if len(members) > 2 * self._max_tasks:
            self._tree.end()
            return
        half = self._max_tasks // 2
        for member in sorted(members, key=lambda each: (each.threads > half, each.started), reverse=True):
            member.kill()
            excess -= member.threads
            if excess <= 0:
                break


def _share_bytes(member: Member) -> int:
    """The process's memory, with each shared page divided among those that share it."""
    try:
        with open(f"/proc/{member.pid}/smaps_rollup", "rb") as file:
            return 1024 * sum(int(line.split()[1]) for line in file if line.startswith(_OWN_MEMORY))
    except PermissionError:
        return member.resident_bytes
    except (FileNotFoundError, ProcessLookupError):
        return 0
