"""A workspace that 0.1.0 stored opens whole.

`format-1.tar.xz` is a `Folder` with a scripted model after `eval`, `search`, `test` and two promotions.
Its `views.json` holds the rows that 0.1.0 gave for each view. Never make it again with later code.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from meta_harness import release
from meta_harness.evaluation.evaluate import evaluate
from meta_harness.evaluation.registry import resolve
from meta_harness.evaluation.run import Run
from meta_harness.models import gateway
from meta_harness.store.compaction import compact
from meta_harness.workspace import Workspace


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(gateway, "_open_provider", lambda _: pytest.fail("a stored reply was not found"))
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def comparable(rows, columns):
    """In any order, and without the last digits, which the order of a sum decides."""
    parsed = (json.loads(row, parse_float=lambda number: round(float(number), 9)) for row in rows)
    return sorted(json.dumps([row[column] for column in columns]) for row in parsed)


@pytest.mark.parametrize("compacted", [False, True])
def test_every_view_keeps_its_rows(root, compacted):
    if compacted:
        with Run(Workspace(root)) as run:
            result = compact(run)
        assert result.files_after < result.files_before
    with Workspace(root).analysis() as analysis:
        for view, then in json.loads((root / "views.json").read_text()).items():
            now = [row["row"] for row in analysis.rows(f'select to_json(t)::text as row from "{view}" t')]
            assert comparable(now, then[0]) == comparable(map(json.dumps, then), then[0]), view


def test_nothing_is_paid_for_again(root):
    shutil.copy(root / "ask.py", root / "again.py")
    with Run(Workspace(root)) as run:
        run.wait(evaluate(run, resolve(run, "again.py")))
        scores = {row["candidate"]: row["score"] for row in run.analysis.rows("from leaderboard")}
    assert scores == pytest.approx({"framed": 1, "ask": 2 / 3, "again": 2 / 3, "broken": 0})


def test_its_releases_roll_back(root):
    assert release.rollback(Workspace(root)).candidate == "ask"
