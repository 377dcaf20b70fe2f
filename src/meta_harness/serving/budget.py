"""The cap on what served requests may spend in any `[serve] window_s`."""

import time
from collections import deque

from meta_harness.core.config.model import BudgetConfig
from meta_harness.core.config.search import ServeConfig
from meta_harness.errors import (
    BudgetExhaustedError,
)
from meta_harness.models.budget import ROUNDING_USD, Budget
from meta_harness.store.ledger import SERVING_RUN_ID, Charge, Ledger

_BUCKETS = 1000


class RollingBudget(Budget):
    """Counts the ledger's charges of the last `window_s`, so restarts and other servers count too."""

    def __init__(self, config: ServeConfig, ledger: Ledger) -> None:
        super().__init__(BudgetConfig(usd=config.usd), ledger, SERVING_RUN_ID)
        self._serve = config
        self._last = 0
        self._recent: deque[tuple[float, float]] = deque()
        """When each bucket of charges expires, and their cost."""

    def _fits(self, usd: float, tokens: int, role: str | None) -> bool:
        spent = self._accounts[0].usd = self._spent_lately()
        try:
            return super()._fits(usd, tokens, role)
        except BudgetExhaustedError:
            raise self._reached(spent, usd) from None

    def _hold(self, worst: Charge) -> int:
        """Stores the reservation before checking the cap, so that concurrent servers cannot both pass it."""
        hold = super()._hold(worst)
        # Holds are read first: one that becomes a charge in between is then counted twice, not missed.
        reserved = self.ledger.reserved_usd(SERVING_RUN_ID, time.time() - self._serve.window_s)
        taken = reserved + self._spent_lately()
        if worst.cost_usd and taken > self._serve.usd + ROUNDING_USD:
            self.ledger.release(hold)
            raise self._reached(taken - worst.cost_usd, worst.cost_usd)
        return hold

    def _reached(self, spent: float, usd: float) -> BudgetExhaustedError:
        cap = self._serve
        return BudgetExhaustedError(
            f"The spend cap is reached: ${spent:.4f} of ${cap.usd:g} in {cap.window_s:g} seconds, and "
            f"the next call could cost ${usd:.4f}. Try later, or raise `[serve] usd` and restart."
        )

    def _spent_lately(self) -> float:
        now, window_s, recent = time.time(), self._serve.window_s, self._recent
        for number, at, cost_usd in self.ledger.paid_after(SERVING_RUN_ID, self._last, now - window_s):
            self._last = number
            if recent and at + window_s <= recent[-1][0]:
                recent[-1] = recent[-1][0], recent[-1][1] + cost_usd
            elif cost_usd:
                recent.append((at + window_s + window_s / _BUCKETS, cost_usd))
        while recent and recent[0][0] < now:
            recent.popleft()
        return sum(cost_usd for _, cost_usd in recent)
