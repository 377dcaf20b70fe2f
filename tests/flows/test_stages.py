"""Flows called from Python."""

import pytest

from meta_harness.errors import InputError
from meta_harness.flows import reporting
from meta_harness.flows.search import search
from meta_harness.flows.stages import analyze, evaluate, propose
from tests.support.prefect import eventually


@pytest.mark.parametrize("arguments", [[], ["."]])
def test_a_workspace_needs_an_absolute_path(arguments):
    with pytest.raises(InputError, match="absolute path"):
        search(*arguments)


def test_each_stage_runs_alone_and_a_broken_report_is_only_a_warning(
    folder, model, in_process, prefect_api, monkeypatch
):
    def statuses():
        return dict(folder.sql("select candidate, status from candidates"))

    model.reply = lambda prompt: "billing"
    folder.configure(serve={"url": "http://viewer.test"})
    proposed = propose(str(folder.root))
    assert statuses() == {"ask": "evaluated"} | dict.fromkeys(proposed, "pending")
    assert folder.sql("select distinct parent from candidates where status = 'pending'") == [("ask",)]
    assert "wrong_label" in analyze(folder.root)
    monkeypatch.setattr(reporting, "report_page", lambda *_: 1 / 0)
    evaluate(folder.root, proposed[0])
    assert [
        name for name, status in statuses().items() if status == "evaluated" and name != "ask"
    ] == proposed[:1]

    runs = prefect_api.flow_runs(folder.root)
    assert [run["name"] for run in runs] == [
        f"{stage} workspace" for stage in ("propose", "analyze", "evaluate")
    ]
    for name in "report", "analysis":
        page = prefect_api.artifacts(runs[1])[f"workspace-{name}"]["data"]
        assert "wrong\\_label" in page and "(<http://viewer.test/trace?candidate=ask&sample=" in page
        assert "about my" not in page
    assert "(<http://viewer.test/sample?id=" in page
    assert runs[-1]["state_name"] == "Completed"
    eventually(lambda: "An artifact could not be made" in prefect_api.logs(runs[-1]))
