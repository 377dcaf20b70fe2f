"""The API and the flows in a real Jupyter kernel, which has a running event loop."""

import os
import signal
from pathlib import Path
from unittest.mock import patch

import nbformat
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from tests.support.model_server import HANG
from tests.support.workspaces import Folder, oracle

EXAMPLE = Path(__file__).parents[2] / "docs" / "notebook.ipynb"


def client(notebook, folder, **options):
    return NotebookClient(notebook, timeout=120, resources={"metadata": {"path": folder}}, **options)


def shown(cell, kind="text/html"):
    return "".join(output.get("data", {}).get(kind, "") for output in cell.outputs)


def test_the_example_runs(tmp_path, model, prefect_env):
    # Right only when it is shown examples.
    model.reply = lambda prompt: oracle(prompt) if "train ticket" in prompt else "billing"
    folder = Folder(tmp_path / "tickets", model.url, test=30)
    folder.configure(search={"seeds": ["zero_shot"], "candidates": 1}, proposer={"kind": "rules"})
    runner = client(nbformat.read(EXAMPLE, 4), tmp_path)
    with patch.object(runner, "process_message", wraps=runner.process_message) as received:
        notebook = runner.execute(env=os.environ | prefect_env)
    displayed = [call.args[0]["content"].get("data", {}).get("text/plain") for call in received.mock_calls]

    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    _, _, evaluation, search, board, _, flow, verdicts, release = cells
    assert "mine: 0 of 12" in displayed and "<progress" not in shown(evaluation)
    assert "<td>mine</td><td>100.0%</td>" in shown(evaluation)
    assert "zero_shot: 33.3% of 12" in "".join(output.get("text", "") for output in search.outputs)
    assert "Best: " in shown(search) and "zero_shot" in shown(board) and "better" in shown(verdicts)
    assert folder.sql("select count(*) from iterations") == [(2,)]
    [(live,)] = folder.sql("select candidate from releases where is_live")
    assert shown(release, "text/plain") == repr(live)
    # Only Prefect's log is on standard error.
    assert not [o for cell in cells if cell is not flow for o in cell.outputs if o.get("name") == "stderr"]


def test_interrupting_the_kernel_stops_a_search_which_then_resumes(folder, model):
    sources = [
        "from meta_harness import Workspace; workspace = Workspace()",
        "workspace.search(iterations=0)",
        "import psutil; workspace.sql('from coverage')['trials'].item(), psutil.Process().children()",
        "workspace.search(iterations=0).best",
    ]
    notebook = new_notebook(cells=list(map(new_code_cell, sources)))
    runner, calls = client(notebook, folder.root, allow_errors=True), []

    def reply(prompt):
        calls.append(prompt)
        if "search ticket" in prompt and sum("search ticket" in each for each in calls) == 6:
            os.killpg(runner.km.provisioner.pgid, signal.SIGINT)  # As Jupyter's stop button does.
            return HANG
        return oracle(prompt)

    model.reply = reply
    folder.configure(model={"concurrency": 1})
    _, stopped, after, resumed = runner.execute().cells
    assert [output.ename for output in stopped.outputs if "ename" in output] == ["KeyboardInterrupt"]
    assert shown(after, "text/plain") == "(5, [])"
    assert shown(resumed, "text/plain") == "'ask'"
    assert sum("search ticket" in each for each in calls) == 12 + 1
