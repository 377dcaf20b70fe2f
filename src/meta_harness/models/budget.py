"""Caps on dollars, tokens and time. Each call reserves its worst case first, so none can pass a cap."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from meta_harness.core.config.model import BudgetConfig
from meta_harness.errors import BudgetExhaustedError
from meta_harness.models.base import ModelReply
from meta_harness.store.ledger import Charge, Ledger
from meta_harness.store.runs import new_run_id

ROUNDING_USD = 1e-12
# The rest of a cap on time is for cancelling batches and making their calls one by one.
_BATCHES_SHARE = 0.75


@dataclass(slots=True, eq=False)
class _Account:
    """The caps and use of a run or of an iteration."""

    scope: str
    cap_usd: float | None
    cap_tokens: int | None
    cap_s: float | None
    usd: float
    tokens: int
    started: float
    role: str | None = None
    """If given, only calls in this role count."""
    batches: dict[str, tuple[float, int]] = field(default_factory=dict)
    """The worst case of each open batch, in dollars and tokens, which counts as spent."""
    committed_usd: float = 0.0
    committed_tokens: int = 0

    def commit(self, batch: str, worst: tuple[float, int] | None) -> None:
        self.batches.pop(batch, None)
        self.batches |= {batch: worst} if worst else {}
        self.committed_usd = sum(usd for usd, _ in self.batches.values())
        self.committed_tokens = sum(tokens for _, tokens in self.batches.values())

    def remaining_s(self) -> float | None:
        return None if self.cap_s is None else max(0.0, self.started + self.cap_s - time.monotonic())

    def passed_cap(self, usd: float, tokens: int) -> str | None:
        """The cap that this much more would pass, if any."""
        if usd and usd > self.room_usd() + ROUNDING_USD:
            return "usd"
        return "tokens" if tokens and tokens > self.room_tokens() else None

    def room_usd(self) -> float:
        return math.inf if self.cap_usd is None else self.cap_usd - self.usd - self.committed_usd

    def room_tokens(self) -> float:
        return math.inf if self.cap_tokens is None else self.cap_tokens - self.tokens - self.committed_tokens

    def exhausted(self, cap: str, usd: float = 0, tokens: int = 0) -> BudgetExhaustedError:
        if cap == "usd":
            state = f"${self.usd:.4f} of ${self.cap_usd:g} is spent, and the next call could cost ${usd:.4f}"
        elif cap == "tokens":
            state = (
                f"{self.tokens:,} of {self.cap_tokens:,} tokens are used; the next call may take {tokens:,}"
            )
        else:
            state = f"its {self.cap_s:g} seconds are over"
        if cap != "time_s" and self.committed_tokens:
            state += (
                f", while open batches hold ${self.committed_usd:.4f} and {self.committed_tokens:,} tokens"
            )
        span, setting = ("run", cap) if self.scope == "search" else ("iteration", f"iteration_{cap}")
        return BudgetExhaustedError(
            f"The {span}'s budget is reached: {state}. All that was paid for is kept. "
            f"Run again to go on, or raise `[budget] {setting}`.",
            self.scope,
        )


class Use(NamedTuple):
    """What a run paid in one iteration, from the time `since` on."""

    iteration: int
    usd: float
    tokens: int
    since: float


class Budget:
    """One run's budget, for model and proposer together. A run id seen before continues its totals."""

    def __init__(
        self, config: BudgetConfig, ledger: Ledger, run_id: str | None = None, stored: Sequence[Use] = ()
    ) -> None:
        """`stored` is the run's use by the store's tables, which also have that of other machines."""
        self._stored = stored
        self.run_id = run_id or new_run_id()
        self.iteration = 0
        self._config = config
        self.ledger = ledger
        self._accounts = [self._open("search", None, config.usd, config.tokens, config.time_s)]
        self._reservations = 0
        self._reserved_usd = 0.0
        self._reserved_tokens = 0
        self._waiting: list[asyncio.Event] = []

    @property
    def spent_usd(self) -> float:
        return self._accounts[0].usd

    @property
    def spent_tokens(self) -> int:
        return self._accounts[0].tokens

    def begin_iteration(self, iteration: int) -> None:
        """From now on the iteration caps apply too, and charges carry this number."""
        config, self.iteration = self._config, iteration
        caps = config.iteration_usd, config.iteration_tokens, config.iteration_time_s
        self._accounts[1:] = [self._open("iteration", iteration, *caps)]

    def end_iteration(self) -> None:
        """Lifts the iteration caps."""
        self.iteration = 0
        del self._accounts[1:]

    @contextmanager
    def capped(self, scope: str, usd: float, *, role: str | None = None) -> Iterator[_Account]:
        """Caps all that is spent within the block, or only the calls in `role`.

        The BudgetExhaustedError of this cap carries `scope`.
        """
        account = _Account(scope, usd, None, None, 0.0, 0, time.monotonic(), role)
        self._accounts.append(account)
        try:
            yield account
        finally:
            self._accounts.remove(account)

    def remaining_s(self) -> float | None:
        """Seconds until the nearest cap on time, if there is one."""
        return min(
            (left for each in self._accounts if (left := each.remaining_s()) is not None), default=None
        )

    def batches_left_s(self) -> float:
        """Seconds until batches give way to ordinary calls."""
        ends = [each.started + _BATCHES_SHARE * each.cap_s for each in self._accounts if each.cap_s]
        return max(0.0, min([self._accounts[0].started + self._config.batches_s, *ends]) - time.monotonic())

    def room(self) -> tuple[float, float]:
        """The dollars and tokens that a batch may take at most."""
        usd = min(account.room_usd() for account in self._accounts) - self._reserved_usd
        return usd, min(account.room_tokens() for account in self._accounts) - self._reserved_tokens

    def commit(self, batch: str, usd: float, tokens: int) -> None:
        """Counts a batch's worst case as spent, under the caps that apply now, until `release`."""
        for account in self._accounts:
            account.commit(batch, (usd, tokens))

    def release(self, batch: str) -> None:
        for account in self._accounts:
            account.commit(batch, None)

    def check_time(self) -> None:
        """Raises BudgetExhaustedError once a cap on time has passed."""
        for account in self._accounts:
            if account.remaining_s() == 0:
                raise account.exhausted("time_s")

    @asynccontextmanager
    async def reserve(self, *, usd: float, tokens: int, role: str | None = None) -> AsyncIterator["Hold"]:
        """Sets aside the most that a call can use, until the block ends.

        Waits while only other reservations are in the way, so never reserve inside a reservation.
        Raises BudgetExhaustedError if the amount does not fit beside what is already spent.
        """
        while not self._fits(usd, tokens, role):
            released = asyncio.Event()
            self._waiting.append(released)
            await released.wait()
        self._reservations += 1
        self._reserved_usd += usd
        self._reserved_tokens += tokens
        hold = Hold(self, self.iteration, usd)
        try:
            yield hold
        finally:
            self._reservations -= 1
            self._reserved_usd = self._reserved_usd - usd if self._reservations else 0.0
            self._reserved_tokens -= tokens
            for waiter in self._waiting:
                waiter.set()
            self._waiting.clear()
            hold.forfeit()

    def _fits(self, usd: float, tokens: int, role: str | None) -> bool:
        self.check_time()
        accounts = [account for account in self._accounts if account.role in (None, role)]
        for account in accounts:
            if cap := account.passed_cap(usd, tokens):
                raise account.exhausted(cap, usd, tokens)
        beside_others = usd and usd + self._reserved_usd, tokens and tokens + self._reserved_tokens
        return not any(account.passed_cap(*beside_others) for account in accounts)

    def _hold(self, worst: Charge) -> int:
        """A server's budget also checks its shared cap here."""
        return self.ledger.hold(worst)

    def charge(
        self, charge: Charge, entry: tuple[bytes, ModelReply] | None, hold: int | None, buyer: str | None
    ) -> None:
        """As `Ledger.record`, and counts it against the caps."""
        # Counted before it is stored: the money is spent even if the write fails.
        for account in self._accounts if charge.iteration == self.iteration else self._accounts[:1]:
            if account.role in (None, charge.role):
                account.usd += charge.cost_usd
                account.tokens += charge.input_tokens + charge.output_tokens
        self.ledger.record(charge, entry, hold, buyer)

    def _open(
        self, scope: str, iteration: int | None, usd: float | None, tokens: int | None, time_s: float | None
    ) -> _Account:
        spent_usd, spent_tokens, elapsed_s = self.ledger.resume(self.run_id, iteration)
        if stored := [each for each in self._stored if iteration in (None, each.iteration)]:
            spent_usd = max(spent_usd, sum(each.usd for each in stored))
            spent_tokens = max(spent_tokens, sum(each.tokens for each in stored))
            elapsed_s = max(elapsed_s, time.time() - min(each.since for each in stored))
        return _Account(scope, usd, tokens, time_s, spent_usd, spent_tokens, time.monotonic() - elapsed_s)


class Hold:
    """A reservation. Once sent, its call is charged in full unless settled or waived, even after a kill."""

    def __init__(self, budget: Budget, iteration: int, usd: float) -> None:
        self.capped = usd > 0 or any(account.cap_tokens is not None for account in budget._accounts)
        """Whether the call counts against any cap. If not, a lost reply leaves no record."""
        self._budget = budget
        self._iteration = iteration
        self._usd = usd
        self._worst: Charge | None = None
        self._stored: int | None = None
        self._buyer: str | None = None

    def send(
        self,
        role: str,
        model: str,
        input_tokens: int,
        output_tokens: int,
        *,
        candidate: str | None = None,
        split: str | None = None,
        sample_id: str | None = None,
    ) -> None:
        """Call it just before the request leaves, with the most tokens that it can use."""
        span = time.time(), self._budget.run_id, self._iteration
        worst = Charge(*span, role, candidate, split, model, input_tokens, output_tokens, self._usd)
        self._stored = self._budget._hold(worst) if self.capped else None
        self._worst, self._buyer = worst, sample_id

    def settle(
        self,
        input_tokens: int,
        output_tokens: int,
        cost_usd: float,
        entry: tuple[bytes, ModelReply] | None = None,
    ) -> None:
        """Records what the call really used, and with it `entry`, a cache key and its reply."""
        worst, self._worst = self._worst, None
        assert worst
        charge = worst._replace(
            at=time.time(), input_tokens=input_tokens, output_tokens=output_tokens, cost_usd=cost_usd
        )
        self._budget.charge(charge, entry, self._stored, self._buyer)

    def forfeit(self, entry: tuple[bytes, ModelReply] | None = None) -> None:
        """Charges the whole reservation for a call whose use is not known."""
        if self._worst and self.capped:
            self.settle(self._worst.input_tokens, self._worst.output_tokens, self._usd, entry)

    def waive(self) -> None:
        """For a call that the endpoint never got, or turned down."""
        self._worst = None
        if self._stored:
            self._budget.ledger.release(self._stored)
