import pytest

from meta_harness.errors import InputError
from meta_harness.estimate import estimate
from meta_harness.proposer.base import ENTRY_POINT_GROUP
from tests.support.proposals import store_history
from tests.support.workspaces import Folder

PLUGIN = """
from meta_harness.proposer.base import Proposer

class Idle(Proposer):
    def max_usd(self):
        return 1.5

    async def propose(self, context):
        (row,) = context.sql("select candidate from frontier")
        (context.folder / "notes.md").write_text(f"{row['candidate']} leads")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch, model):
    metadata = tmp_path / "site" / "proposer_plugin-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: proposer-plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        f"[{ENTRY_POINT_GROUP}]\nidle = proposer_plugin:Idle\n"
        "absent = proposer_plugin:Absent\nabstract = proposer_plugin:Proposer\n"
    )
    (metadata.parent / "proposer_plugin.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(metadata.parent)
    return Folder(tmp_path / "work", model.url)


def test_a_packages_proposer_is_estimated_run_and_recorded(folder):
    folder.configure(proposer={"kind": "idle"})
    with folder.open() as run:
        store_history(run, "first")
        item = estimate(run, run.plan(2))[-1]
        assert (item.what, item.high_usd) == ("2 iterations of `idle`", 3)
        assert run.propose(run.analyze(), 1, 1) == []
        assert run.results.analysis.rows("select proposer from iterations") == [{"proposer": "idle"}]
        assert run.analyze().notes() == "first leads"


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("claud", "one of: .*claude, command, idle, rules"),
        ("absent", "cannot be loaded"),
        ("abstract", "defines `propose`"),
        ("seed", "reserved"),
    ],
)
def test_an_unusable_kind_is_refused_before_a_search(folder, kind, message):
    folder.configure(proposer={"kind": kind})
    with pytest.raises(InputError, match=message), folder.open() as run:
        run.plan(1).check()
