"""The smallest context that a proposer can run on: a real view, sandbox and budget, and simple checks."""

import asyncio
import json
from importlib.resources import files
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from meta_harness.core.config import Config
from meta_harness.core.config.search import SandboxConfig
from meta_harness.core.observer import Observer
from meta_harness.errors import RequestError
from meta_harness.models.budget import Budget
from meta_harness.proposer.instructions import render
from meta_harness.sandbox import open_sandbox
from meta_harness.store.layout import Layout
from meta_harness.store.ledger import Ledger

SEALED = "sealed-row-7f3a"
HARNESS = "from meta_harness.harness import BaseHarness\n\nclass Harness(BaseHarness):\n    pass\n"


def write_table(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


class SmallContext:
    """Its workspace holds SEALED in `test.csv` and `sealed/test.parquet`, outside the view."""

    briefing = "# Findings\n"
    member, iterations_left, idle_s, batched_reads = 1, 1, 0, ()

    def __init__(self, root, ledger, proposer, budget):
        self.root, self.folder, self.ledger, self.steps = root, root / "view", ledger, []
        self.config = Config(
            task={"search": "search.csv", "test": "test.csv"}, proposer=proposer, budget=budget
        )
        self.budget = Budget(self.config.budget, ledger, "run")
        self.budget.begin_iteration(1)
        self.domain = SimpleNamespace(
            instructions=files("meta_harness.proposer") / "prompts/classification.md"
        )
        root.mkdir(exist_ok=True)
        self.layout, self.observer, self.has_begun = Layout(root), Observer(), asyncio.Event()
        self.layout.ensure()
        write_table(self.folder / "parquet/trials/0.parquet", sample_id=["a", "b"], score=[1.0, 0.0])
        write_table(root / "sealed/test.parquet", sample_id=[SEALED], score=[1.0])
        (root / "test.csv").write_text(f"text,label\n{SEALED},x\n")
        (self.folder / "summary.md").write_text("one\ntwo\n")
        self.checkpoint = root / "checkpoint"
        self.hidden = (root, root / "test.csv")
        self.sandbox = self.host_sandbox = open_sandbox(
            SandboxConfig(kind="local"), owner=root, hidden=self.hidden
        )

    @property
    def instructions(self):
        return render(self.config, self.root, self.domain)

    def save_work(self):
        pass

    def record(self, step):
        self.steps.append(step)

    def recorded(self, kind):
        return [step for step in self.steps if step.kind == kind]

    def details(self, kind):
        return [json.loads(step.detail) for step in self.recorded(kind)]

    def drafts(self):
        folders = self.folder.glob("proposals/*/")
        return [SimpleNamespace(described=(folder / "proposal.json").exists()) for folder in folders]

    async def check(self, warnings_alone=True):
        return {
            path.parent.name: [] if "class Harness" in path.read_text() else ["defines no Harness"]
            for path in sorted(self.folder.glob("proposals/*/harness.py"))
        }

    async def try_draft(self, name, sample_ids, max_calls):
        return f"tried {name} on {sample_ids}"

    def diff(self, candidate, other=None):
        raise RequestError(f"No candidate {candidate}.")


@pytest.fixture
def small_context(tmp_path):
    """Call with the settings of `[proposer]`."""
    with Ledger(tmp_path / "ledger.sqlite") as ledger:
        yield lambda budget=(), **proposer: SmallContext(
            tmp_path / "workspace", ledger, proposer, dict(budget)
        )
