import json
import os
import socket
import threading
from contextlib import suppress
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meta_harness.core.excerpt import Excerpt
from meta_harness.errors import RequestError
from meta_harness.proposer.tools import shell
from meta_harness.proposer.tools.editor import MAX_FILE_BYTES, Edit, edit
from meta_harness.proposer.tools.toolbox import EDITOR, MAX_RESULT_BYTES, Toolbox
from meta_harness.sandbox import open_sandbox
from tests.support.small_context import SEALED

run_shell = partial(shell.run_shell, run=None)


@pytest.fixture
def context(small_context):
    return small_context()


def editing(context, command, path, **arguments):
    return edit(context.folder, Edit(command=command, path=str(path), **arguments))


def test_the_editor_creates_changes_and_shows_a_file(context):
    editing(context, "create", "proposals/a/harness.py", file_text="é\r\nb\u2028b\nc")
    editing(context, "str_replace", context.folder / "proposals/a/harness.py", old_str="c", new_str="d")
    editing(context, "insert", "proposals/a/harness.py", insert_line=2, insert_text="new\n")
    assert (context.folder / "proposals/a/harness.py").read_bytes().decode() == "é\r\nb\u2028b\nnew\nd\n"
    assert editing(context, "view", "proposals/a/harness.py", view_range=(3, -1)) == "3\tnew\n4\td"
    assert editing(context, "view", ".") == "parquet/\nproposals/\nsummary.md"


@pytest.mark.parametrize(
    ("command", "path", "arguments", "message"),
    [
        ("str_replace", "summary.md", {"old_str": "o"}, "occurs 2 times"),
        ("str_replace", "summary.md", {}, "needs `old_str`"),
        ("insert", "summary.md", {"insert_line": 3, "insert_text": "x"}, "from 0 to 2"),
        ("view", "summary.md", {"view_range": (2, 1)}, "must run forwards"),
        ("view", "absent", {}, "No such file"),
        ("view", "a\0b", {}, "outside your working folder"),
        ("view", "parquet/trials/0.parquet", {}, "only UTF-8"),
        ("create", "summary.md", {}, "needs `file_text`"),
        ("create", "parquet", {"file_text": "x"}, "Is a directory"),
    ],
)
def test_the_editor_explains_mistakes_and_changes_nothing(context, command, path, arguments, message):
    with pytest.raises(RequestError, match=message):
        editing(context, command, path, **arguments)
    assert (context.folder / "summary.md").read_text() == "one\ntwo\n"
    assert sorted(os.listdir(context.folder)) == ["parquet", "summary.md"]


def test_the_editor_refuses_a_huge_file(context):
    (context.folder / "huge").write_bytes(b"x" * (MAX_FILE_BYTES + 1))
    with pytest.raises(RequestError, match="with the shell"):
        editing(context, "view", "huge")


def test_the_editor_cannot_read_or_change_the_test_split(context):
    sealed = context.root / "test.csv"
    (context.folder / "link").symlink_to(sealed)
    (context.folder / "up").symlink_to(context.root)
    (context.folder / "hard").hardlink_to(sealed)
    os.mkfifo(context.folder / "fifo")
    outside = [sealed, "../test.csv", f"{context.folder}/../test.csv", "up/test.csv", "up/new"]
    for path in [*outside, "link", "up", "hard", "fifo"]:
        with pytest.raises(RequestError):
            editing(context, "view", path)
        with pytest.raises(RequestError):
            editing(context, "str_replace", path, old_str=SEALED)
    for path in outside:
        with pytest.raises(RequestError):
            editing(context, "create", path, file_text="lost")
    for path in "link", "hard", "fifo":
        editing(context, "create", path, file_text="replaced")
    assert SEALED in sealed.read_text()
    assert not (context.root / "new").exists()


def test_a_folder_swapped_for_a_link_meanwhile_is_not_followed(context):
    (context.folder / "real").mkdir()
    (context.folder / "real/test.csv").write_text("harmless")
    (context.folder / "link").symlink_to(context.root)
    done, seen = threading.Event(), set()

    def swap():
        while not done.is_set():
            for name in "real", "link":
                (context.folder / name).rename(context.folder / "swapped")
                (context.folder / "swapped").rename(context.folder / name)

    swapper = threading.Thread(target=swap)
    swapper.start()
    try:
        attempts = 0
        while (attempts := attempts + 1) < 2000 or not seen:
            with suppress(RequestError):
                seen.add(editing(context, "view", "swapped/test.csv"))
    finally:
        done.set()
        swapper.join()
    assert seen == {"1\tharmless"}


async def test_the_shell_works_in_the_view_and_reaches_nothing_else(context, sandbox_config, monkeypatch):
    monkeypatch.setenv("PLANTED_KEY", SEALED)
    sandbox = open_sandbox(sandbox_config, owner=context.root, hidden=context.hidden)
    script = "grep -c o summary.md; python3 -c 'print(6 * 7)' > made; echo oops >&2"
    assert await run_shell(sandbox, context.folder, script) == "2\noops\n"
    assert (context.folder / "made").read_text() == "42\n"
    with socket.create_server(("127.0.0.1", 0)) as server:
        output = await run_shell(
            sandbox,
            context.folder,
            f"""cat ../test.csv {context.root}/test.csv; ln -s ../test.csv soft; ln ../test.csv hard
            cat soft hard; grep -r sealed- ..; env; echo lost > ../test.csv
            (echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}) || echo no network""",
        )
    assert SEALED not in output
    assert output.endswith("no network\n")
    assert SEALED in (context.root / "test.csv").read_text()


async def test_the_shell_is_bounded(context):
    with pytest.raises(RequestError, match=r"(?s)^y\n.*bytes omitted.*stopped after 1 s") as stopped:
        await run_shell(context.sandbox, context.folder, "yes", timeout_s=1)
    assert len(str(stopped.value)) < 20_000
    with pytest.raises(RequestError, match=r"(?s)why.*exit status 3"):
        await run_shell(context.sandbox, context.folder, "sleep 1000 & echo why; exit 3")
    assert await run_shell(context.sandbox, context.folder, f"# {'x' * 200_000}\ncat; echo long") == "long\n"


@given(
    st.lists(st.sampled_from(["KEYVALUE", "-", "---"]), max_size=40), st.integers(2, 60), st.integers(1, 9)
)
def test_no_piece_of_a_secret_survives_cutting(pieces, limit, chunk):
    data, excerpt = "".join(pieces).encode(), Excerpt(limit, {"n": "KEYVALUE"})
    for start in range(0, len(data), chunk):
        excerpt.add(data[start : start + chunk])
    assert not set(excerpt.text()) & set("KEYVALUE")
    if len(data) <= limit:
        assert excerpt.text() == data.decode().replace("KEYVALUE", "[$n]")


async def test_calls_are_recorded_with_the_files_they_name(context):
    toolbox = Toolbox(context)
    results = [
        await toolbox.call(
            "bash", {"command": f"head -1 ./summary.md; ls {context.folder}/parquet/* >/dev/null"}
        ),
        await toolbox.call(EDITOR, {"command": "view", "path": str(context.folder / "summary.md")}),
        await toolbox.call("try", {"name": "a", "sample_ids": ["s"]}),
        await toolbox.call("diff", {"candidate": "b"}),
        await toolbox.call("sql", {"sql": "SELECT 1"}),
    ]
    assert [result.output for result in results] == [
        "one\n",
        "1\tone\n2\ttwo",
        "tried a on ['s']",
        "No candidate b.",
        "Wrong arguments. query: Field required.",
    ]
    assert context.details("tool") == [
        {"tool": "bash", "paths": ["summary.md", "parquet/*"], "is_error": False},
        {"tool": EDITOR, "paths": ["summary.md"], "is_error": False},
        {"tool": "try", "paths": ["proposals/a/harness.py"], "is_error": False},
        {"tool": "diff", "paths": ["candidates/b"], "is_error": True},
        {"tool": "sql", "paths": [], "is_error": True},
    ]
    assert json.loads(context.steps[3].input) == {"candidate": "b"}


async def test_every_result_is_bounded(context):
    (context.folder / "long").write_text("x" * 500_000)
    result = await Toolbox(context).call(EDITOR, {"command": "view", "path": "long"})
    assert len(result.output) < MAX_RESULT_BYTES + 100


@pytest.mark.parametrize("sees", ["scores", "summaries"])
async def test_tools_that_show_traces_are_withheld_with_them(small_context, sees):
    toolbox = Toolbox(small_context(sees=sees))
    assert {tool["name"] for tool in toolbox.definitions()} == {"sql", "bash", EDITOR, "check"}
    assert "no tool 'try'" in (await toolbox.call("try", {"name": "a", "sample_ids": ["s"]})).output
