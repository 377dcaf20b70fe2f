"""The commands as a user meets them."""

import os
import re
import subprocess

import pytest

from tests.support.workspaces import Folder, rows, write_rows

HEAVY = {"prefect", "anthropic", "polars", "docker", "ctranslate2", "duckdb", "pyarrow", "numpy", "pydantic"}
NASTY = "[bold]x[/red] :smile: \x1b]0;title\x07\x1b[2J\x9b"
SHOWN = r"[bold]x[/red] :smile: \x1b]0;title\x07\x1b[2J\x9b"


def with_imports(folder, *arguments):
    """What a command prints, and the packages that it imports."""
    done = folder.cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    return done.stdout, set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))


def test_help_imports_nothing_heavy(folder):
    output, imported = with_imports(folder, "--help")
    assert "demo" in output and "...\n" not in output.partition("Commands:")[2]
    assert "click" in imported
    assert not imported & {*HEAVY, "rich", "aiohttp"}


def test_looking_around_never_imports_prefect(folder, model):
    folder.run_trials("guess", 'def solve(self, query):\n    return {"label": "login"}')
    for arguments, expected in {
        ("eval", "ask.py"): "ask: 100.0% of 12",
        ("sql", "select max(score) * 42 as answer from leaderboard"): "42",
        ("sql", "show tables"): "failure_groups",
        ("sql", "select created_at, status from candidates"): "evaluated",
        ("status",): "2 evaluated",
        ("show", "guess"): "wrong_label",
        ("diff", "guess", "ask"): "+        return {'label': 'login'}",
        ("trace", "guess"): "prediction: login",
        ("doctor",): "6 train, 12 search, 12 test",
    }.items():
        output, imported = with_imports(folder, *arguments)
        assert expected in output
        assert "meta_harness" in imported
        assert "prefect" not in imported, arguments
    assert len(model.requests) == 12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "absent.py"], "absent.py"),
        (["show", "absent"], "absent"),
        (["diff", "absent"], "absent"),
        (["trace", "absent"], "absent"),
        (["sql", "selec 1"], "syntax error"),
        (["search", "--iterations", -1], "--iterations"),
        (["-C", "no-such-folder", "status"], "not a workspace"),
        (["-C", "no-such-folder", "doctor"], "no folder"),
    ],
    ids=str,
)
def test_bad_input_exits_with_2(folder, arguments, message):
    done = folder.invoke(*arguments, status=2)
    assert message in done.stderr
    assert not done.stdout


def test_the_process_ends_with_2_for_bad_input(folder):
    done = folder.cli("search", "--iterations", 1, "--more", 1, "--dry-run", status=2)
    assert "not both" in done.stderr
    assert not done.stdout


def test_failed_work_exits_with_1(folder, model):
    model.api_key = "only-this-one"
    assert "401" in folder.invoke("eval", "ask.py", status=1).stderr
    assert "FAIL  model" in folder.invoke("doctor", "--call", status=1).stdout
    with folder.open():
        assert "already writing" in folder.cli("search", status=1).stderr


def test_a_folder_with_only_the_settings_is_a_workspace(folder, tmp_path):
    data, folder.root = folder.root, tmp_path / "bare"
    folder.root.mkdir()
    splits = {split: str(data / f"{split}.csv") for split in ("train", "search", "test")}
    folder.configure(task=splits, search={"seeds": []})
    assert "Nothing has been evaluated" in folder.invoke("status").stdout
    assert folder.json("sql", "from leaderboard") == []
    assert folder.json("eval", "nearest_neighbour").items() >= {"n": 12, "score": 1}.items()


def test_markup_and_escape_codes_stay_text(tmp_path, model):
    folder = Folder(tmp_path / "workspace", model.url, search=1)
    write_rows(folder.root / "search.csv", [(f"{text} {NASTY}.", label) for text, label in rows("search", 3)])
    comment = "# [/red] \x1b[2J"
    folder.write("loud", f"def solve(self, query):  {comment}\n    raise ValueError({NASTY!r})")
    folder.run_trials("ask")
    for arguments in (
        ("eval", "loud.py"),
        ("trace", "loud"),
        ("show", "loud"),
        ("sql", "select input from samples"),
    ):
        output = folder.invoke(*arguments).stdout
        assert "[bold]x[/red] :smile:" in output, arguments
        assert not set(output) & set("\x1b\x07\x9b"), arguments
    assert SHOWN in output
    assert "\x1b" not in folder.invoke("diff", "loud", "ask").stdout
    assert folder.invoke("show", "loud", "--source").stdout == (folder.root / "loud.py").read_text()
    assert NASTY in folder.json("trace", "loud")["input"]


@pytest.mark.parametrize("options", [[], ["--json"]], ids=["table", "json"])
def test_a_reader_that_has_left_causes_no_noise(folder, options):
    reader, writer = os.pipe()
    os.close(reader)
    command = folder.command("sql", "from range(100000)", *options)
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, "")
