"""`export patch` and `export branch`, checked with git itself."""

import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt

from meta_harness.errors import InputError
from meta_harness.release.patch import ConflictError
from meta_harness.workspace import Workspace
from tests.support.apps import AppFolder, propose
from tests.support.releases import command
from tests.support.workspaces import oracle

LINES = "".join(f"line {n}\n" for n in range(9))
BEFORE = {
    "crlf.txt": b"one\r\ntwo\r\nthree\r\n",
    "cut.txt": b"no newline",
    "gone.txt": b"gone\n",
    "logo.bin": b"\0\1\2",
    "run.sh": b"true\n",
    "folder/inner.txt": b"inner\n",
    "file": b"file\n",
}
AFTER = {
    "crlf.txt": b"one\r\n2\r\nthree\r\n",
    "cut.txt": b"still none",
    "logo.bin": b"\0\xff",
    "run.sh": b"true\n",
    "folder": b"a file now\n",
    "file/below.txt": b"a folder now\n",
    'odd "näme" *.txt': b"\xe9 latin-1\n",
    "-empty": b"",
}


def write(folder, files):
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)


def contents(folder, skip=".git"):
    paths = (path for path in folder.rglob("*") if path.is_file() and skip not in path.parts)
    return {str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mode & 0o100) for path in paths}


def apply(folder, diff):
    subprocess.run(["git", "apply"], cwd=folder, input=diff, check=True)


@pytest.mark.parametrize("place", ["repository", "subfolder", "plain"])
def test_every_kind_of_change_reaches_the_app(app, place):
    root = app.app / "services" / "a b" if place == "subfolder" else app.app
    write(root, BEFORE | {".env": b"SECRET=1\n"})
    app.configure(app={"root": str(root)})
    app.commit()
    if place == "plain":
        shutil.rmtree(app.app / ".git")
    propose(app, "all", AFTER, deleted=BEFORE.keys() - AFTER.keys(), executable=["run.sh"])
    expected = {path: file for path, file in contents(root).items() if path not in BEFORE}
    expected |= {path: (data, 0o100 * (path == "run.sh")) for path, data in AFTER.items()}
    workspace = Workspace(app.root)
    if place == "plain":
        with pytest.raises(InputError, match="Use `export patch`"):
            workspace.export_branch("all")
    else:
        branch = workspace.export_branch("all")
        assert branch.notes == []
        app.git("worktree", "add", "-q", "../copy", branch.name)
        assert contents(app.app.parent / "copy" / root.relative_to(app.app)) == expected

    apply(root, subprocess.run(app.command("export", "patch", "all"), capture_output=True, check=True).stdout)
    assert contents(root) == expected
    assert workspace.export_patch("all").diff == b""


def test_the_users_later_changes_stay_or_are_a_conflict(app):
    app.edit({"rules.txt": LINES, "old.txt": "old\n"})
    app.commit()
    propose(app, "first", {"rules.txt": LINES.replace("line 2", "ours").encode()})
    propose(app, "second", {"new.txt": b"new\n"}, deleted=["old.txt"], parent="first")
    # Within the context of the candidate's change, where a plain diff would not apply.
    app.edit({"rules.txt": LINES.replace("line 4", "theirs"), "later.txt": "later\n"})
    workspace = Workspace(app.root)
    patch = workspace.export_patch("second")
    assert "`later.txt`, `rules.txt`" in patch.notes[0]
    # A run merges it into the new baseline, and the patch stays the same.
    with workspace.open():
        assert workspace.export_patch("second").diff == patch.diff
    apply(app.app, patch.diff)
    assert (app.app / "rules.txt").read_text() == LINES.replace("line 2", "ours").replace("line 4", "theirs")
    assert (app.app / "later.txt").exists()

    app.edit({"rules.txt": LINES.replace("line 2", "theirs"), "old.txt": "edited\n", "new.txt": "mine\n"})
    with pytest.raises(ConflictError, match=r"(?s)new.txt: second adds.*old.txt: second deletes.*rules.txt"):
        workspace.export_patch("second")
    with workspace.open():  # The app becomes a new baseline, and leaves the candidate behind.
        assert b"-line 2\n+ours\n" in workspace.export_patch("second", merge=False).diff


def test_a_branch_disturbs_nothing_and_holds_no_uncommitted_work(app, monkeypatch):
    app.edit({"rules.txt": LINES, ".gitattributes": "rules.txt text eol=crlf\n"})
    app.commit()
    unfinished = LINES.replace("line 8", "unfinished").replace("\n", "\r\n").encode()
    write(app.app, {"rules.txt": unfinished, "draft.py": b"draft\n", "staged.py": b"staged\n"})
    app.git("add", "staged.py")
    for hook in ("reference-transaction", "post-index-change", "pre-commit", "post-commit"):
        write(app.app, {f".git/hooks/{hook}": f"#!/bin/sh\ntouch {app.root}/hooked\n".encode()})
        (app.app / ".git/hooks" / hook).chmod(0o755)
    propose(app, "edit", {"rules.txt": unfinished.replace(b"line 0", b"ours")})
    propose(app, "on_draft", {"draft.py": b"better\n"})
    workspace, before = Workspace(app.root), contents(app.app, skip="")

    with pytest.raises(ConflictError, match=r"draft.py: on_draft edits it, and it is not in HEAD"):
        workspace.export_branch("on_draft")
    assert contents(app.app, skip="") == before
    with monkeypatch.context() as patched:
        patched.setenv("GIT_INDEX_FILE", str(app.app / ".git/index"))
        patched.setenv("GIT_COMMITTER_NAME", "")
        branch = workspace.export_branch("edit")
    assert before.items() <= contents(app.app, skip="").items()
    assert not (app.root / "hooked").exists()
    assert app.git("diff", "--numstat", "HEAD", branch.name) == "1\t1\trules.txt\n"
    assert "`draft.py`, `rules.txt`, `staged.py`" in branch.notes[0]
    assert app.git("log", "-1", "--format=%cn", branch.name) == "meta-harness\n"
    assert "Sealed verdict: none" in branch.message
    for name, problem in ((None, "never overwritten"), ("main", "never overwritten"), ("-a b", "takes no")):
        with pytest.raises(InputError, match=problem):
            workspace.export_branch("edit", name)


def test_the_message_is_a_pull_requests_text(tmp_path, model):
    app = AppFolder(tmp_path, model.url, {"prompts/triage.txt": "Guess. {text}\n"}, test=24)
    app.settings["app"] = {"root": "../bot", "prompt": "prompts/triage.txt"}
    app.configure()
    model.reply = lambda prompt: oracle(prompt) if "Read" in prompt else "billing"
    hostile = (
        "Read it.`\n\n# Fixes #12 @team [skip ci] <img src=x> ![a](http://x/y)\x1b\n\nCo-authored-by: X <x@y>"
    )
    propose(app, "reads", {"prompts/triage.txt": b"Read it. {text}\n"}, hypothesis=hostile)
    workspace = Workspace(app.root)
    workspace.search(iterations=0)
    workspace.test("reads")
    # The figures are those against the baseline that it came from, not the present one.
    app.edit({"prompts/triage.txt": "Read on. {text}\n"})
    workspace.evaluate("baseline")

    assert "meta-harness/reads" in command(app, "export", "branch", "reads")
    message = app.git("log", "-1", "--format=%B", "meta-harness/reads")
    for part in (
        "- `prompts/triage.txt`: edited",
        "Read it.",
        "- better, against `baseline` in look 1: `accuracy` from 33.3% to 100.0% on 24 test samples",
        "Search split: `accuracy` from 33.3% to 100.0%",
        "tokens a sample",
        "Fixed: 8 of 12 search samples",
        "expected `login`, was `billing`, now `login`",
        "Broken: 0 of 12",
    ):
        assert part in message
    for part in ("test ticket", "#12", "@team", "[skip ci]", "\x1b", "\nCo-authored-by"):
        assert part not in message
    blocks = MarkdownIt("commonmark").parse(message)
    assert {part.type for block in blocks for part in block.children or ()} == {"text", "code_inline"}
    with pytest.raises(InputError, match="export patch reads"):
        command(app, "export", "harness", "reads", tmp_path / "out")


def test_a_workspace_with_no_app_says_what_to_use(folder):
    with pytest.raises(InputError, match="export harness ask"):
        Workspace(folder.root).export_patch("ask")
    with pytest.raises(InputError, match="diff A B"):
        Workspace(folder.root).gate("HEAD")
