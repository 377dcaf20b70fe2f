"""Real workspaces on a real S3 server."""

import os

from meta_harness import Workspace, remote
from tests.support.workspaces import ANY_LATENCY


def standing(root):
    return [row | ANY_LATENCY for row in Workspace(root).status()["candidates"]]


def test_a_pull_into_an_empty_folder_resumes_with_no_call_repeated(folder, model, remote_url, tmp_path):
    folder.configure(store={"remote": remote_url})
    (folder.root / ".env").write_text("KEY=stays-behind")
    first = Workspace(folder.root)
    first.search(1)
    first.promote("ask")
    assert first.push().files > 10
    assert first.push().files == 0

    other = tmp_path / "elsewhere" / "copy"
    assert remote.pull(other, remote_url).conflicts == ()
    for path in other.rglob("*"):
        os.utime(path, (1, 1))
    assert sorted(path.name for path in other.iterdir() if path.is_file()) == [
        *("ask.py", "meta-harness.toml", "search.csv", "test.csv", "train.csv")
    ]
    assert standing(other) == standing(folder.root)
    assert Workspace(other).status()["live"] == "ask"
    calls = len(model.requests)
    (other / "again.py").write_text((other / "ask.py").read_text() + "# The same calls.\n")
    assert Workspace(other).evaluate("again.py").score == 1
    assert len(model.requests) == calls

    Workspace(other).search(2)
    Workspace(other).push()
    first.pull()
    assert standing(other) == standing(folder.root)
    assert first.sql("from iterations")["iteration"].to_list() == [1, 2]
    assert first.pull().files == 0
