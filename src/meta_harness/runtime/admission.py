"""Decides when work may enter the sandbox, so that our concurrency does not count against a candidate."""

import asyncio
import os
from collections import deque
from typing import Literal

Mode = Literal["shared", "core", "alone"]
"""How much of the sandbox a piece of work needs: a share, a core of its own, or all of it."""

_GRACE_S = 0.1
_QUEUED_WORK_S = 0.015
"""Light samples may queue for a core up to this much work, which lets their messages travel in batches."""
_MAX_QUEUED = 6
_MAX_TRIALS = 256


class Ticket:
    """One admitted piece of work."""

    __slots__ = ("admitted", "burst_s", "company", "crowd", "mode")

    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self.admitted: asyncio.Future[None] | None = None
        self.burst_s = 0.0
        self.crowd = 1
        """The most samples seen computing at once while this one was."""
        self.company = 1
        """The most samples seen in the sandbox with this one."""


class Admission:
    """Admits a sample only while few are computing. Those that wait on the host do not count."""

    def __init__(self, concurrency: int) -> None:
        affinity = getattr(os, "sched_getaffinity", None)
        self.cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        self._capacity = min(concurrency, _MAX_TRIALS)
        self._mode: Mode = "shared"
        self._running: set[Ticket] = set()
        self._computing: set[Ticket] = set()
        self._overdue: set[Ticket] = set()
        self._waiting: deque[Ticket] = deque()
        self._reruns: deque[Ticket] = deque()
        self._sample_cpu_s = _QUEUED_WORK_S
        self._queued = 1
        """Samples that may compute at once, for each core."""

    def overfilled(self, company: int) -> None:
        """A sample that fits alone did not fit among this many."""
        if company > 1:
            self._capacity = min(self._capacity, company // 2)

    async def enter(self, mode: Mode) -> Ticket:
        ticket = Ticket(mode)
        if not (self._waiting or self._reruns) and self._fits(ticket):
            self._admit(ticket)
            return ticket
        ticket.admitted = asyncio.get_running_loop().create_future()
        (self._waiting if mode == "shared" else self._reruns).append(ticket)
        try:
            await ticket.admitted
        except BaseException:
            self.leave(ticket)
            raise
        return ticket

    def leave(self, ticket: Ticket) -> None:
        self._running.discard(ticket)
        self.pause(ticket)

    def pause(self, ticket: Ticket) -> None:
        """It has begun to wait on the host."""
        self._computing.discard(ticket)
        self._overdue.discard(ticket)
        self._pump()

    def resume(self, ticket: Ticket) -> None:
        ticket.burst_s = 0.0
        self._computing.add(ticket)

    def observe(self, cpu_s: float) -> None:
        """Learns how heavy this harness's samples are."""
        self._sample_cpu_s += (max(cpu_s, 1e-6) - self._sample_cpu_s) / 4
        self._queued = max(1, min(int(_QUEUED_WORK_S / self._sample_cpu_s), _MAX_QUEUED))

    def tick(self, elapsed_s: float) -> None:
        """Stops counting samples that sleep or loop. Each coreful of them doubles the grace."""
        grace_s = max(_GRACE_S, 2 * self._sample_cpu_s) * 2 ** (len(self._overdue) // self.cores)
        crowd = len(self._computing) + len(self._overdue)
        for ticket in self._running:
            ticket.company = max(ticket.company, len(self._running))
        for ticket in self._computing | self._overdue:
            ticket.crowd = max(ticket.crowd, crowd)
            ticket.burst_s += elapsed_s
            if ticket.burst_s > grace_s:
                self._computing.discard(ticket)
                self._overdue.add(ticket)
        self._pump()

    def _fits(self, ticket: Ticket) -> bool:
        if not self._running:
            return True
        if ticket.mode != self._mode or ticket.mode == "alone" or len(self._running) >= self._capacity:
            return False
        if ticket.mode == "core":
            return len(self._running) < self.cores
        return len(self._computing) < self.cores * self._queued

    def _admit(self, ticket: Ticket) -> None:
        self._mode = ticket.mode
        self._running.add(ticket)
        self._computing.add(ticket)
        ticket.company = len(self._running)

    def _pump(self) -> None:
        while queue := self._reruns or self._waiting:
            ticket = queue[0]
            if ticket.admitted and not ticket.admitted.done():
                if not self._fits(ticket):
                    return
                self._admit(ticket)
                ticket.admitted.set_result(None)
            queue.popleft()
