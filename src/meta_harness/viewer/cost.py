"""What has been paid up to this moment. A running search has it in the ledger before it is in Parquet."""

import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from meta_harness.errors import MetaHarnessError
from meta_harness.store.ledger import SERVING_RUN_ID
from meta_harness.viewer.reader import Reader

_LATEST_RUN = """
WITH latest AS (
    SELECT run_id, last_charge FROM starts WHERE iteration = -1 AND run_id <> ? ORDER BY at DESC LIMIT 1
)
SELECT latest.run_id, total(cost_usd), total(input_tokens + output_tokens)
FROM latest LEFT JOIN charges ON id > last_charge AND charges.run_id = latest.run_id
GROUP BY latest.run_id
"""


@dataclass(frozen=True)
class Cost:
    """The latest run, which the budget caps, and all runs together. Serving has a cap of its own."""

    run_usd: float
    run_tokens: int
    total_usd: float


def read_cost(reader: Reader) -> Cost:
    run_id, usd, tokens = _latest_run(reader.workspace.layout.ledger)
    query = "select coalesce(fsum(cost_usd), 0) as usd from charges where run_id <> ?"
    return Cost(usd, int(tokens), usd + reader.analysis.rows(query, [run_id])[0]["usd"])


def _latest_run(ledger: Path) -> tuple[str, float, float]:
    if not ledger.exists():
        return "", 0, 0
    # SQLite makes a file beside one in WAL mode, unless a writer has or it is told that nobody writes.
    is_frozen = not os.access(ledger.parent, os.W_OK) and not Path(f"{ledger}-shm").exists()
    try:
        with closing(
            sqlite3.connect(f"{ledger.as_uri()}?mode=ro&immutable={is_frozen:d}", uri=True)
        ) as connection:
            # A run that is only now making the file has no tables yet.
            ready = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'starts'").fetchone()
            return (ready and connection.execute(_LATEST_RUN, [SERVING_RUN_ID]).fetchone()) or ("", 0, 0)
    except sqlite3.Error as error:
        raise MetaHarnessError(f"Cannot read the spend from {ledger}: {error}.") from None
