"""`init` for an app and for a prompt, and the rows that an app is given."""

import datetime
import decimal
import json

import polars as pl
import pytest
from click.testing import CliRunner

from meta_harness.cli.init import init
from meta_harness.errors import InputError
from meta_harness.evaluation.baseline import snapshot
from meta_harness.workspace import Workspace
from tests.apps.test_snapshot import write

ORDERS = [
    {"id": n, "note": f"order number {n} is here", "total": n + 0.5, "items": [{"n": n}], "label": str(n % 2)}
    for n in range(40)
]
SOURCE = """
raise SystemExit("init must not import this")
MODEL = "gpt-4o-mini"
def text(note: str): ...
def row(order): return order["total"]
async def columns(total, note, client=None): ...
def needs(note, client): ...
def nothing(): ...
"""


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    write(tmp_path, {"app/src/bot/review.py": SOURCE, "app/rows.jsonl": "\n".join(map(json.dumps, ORDERS))})

    def run(*arguments, data="app/rows.jsonl"):
        CliRunner().invoke(init, ["tuning", "--data", data, *arguments], catch_exceptions=False)
        return Workspace("tuning").read_task()

    return run


@pytest.mark.parametrize(
    ("arguments", "columns"),
    [
        (["--entry", "bot.review:text"], ["note"]),
        (["--entry", "bot.review:row"], ["id", "note", "total", "items"]),
        (["--entry", "src/bot/review.py:columns", "--domain", "math", "--label", "label"], ["total", "note"]),
        (["--command", "node 'a b.js'", "--domain", "custom"], ["id", "note", "total", "items"]),
        (["--entry", "bot.review:row", "--input", "items"], ["items"]),
    ],
)
def test_an_app_gets_the_columns_that_it_takes_with_their_types(make, arguments, columns):
    task = make("--app", "app", *arguments)

    main = task.datasets["main"]
    assert (list(main.columns), main.structured) == (columns, columns != ["note"])
    assert [len(main.splits[split]) for split in ("search", "test")] == [14, 18]
    rows = [{name: row[name] for name in columns} if columns[1:] else row[columns[0]] for row in ORDERS]
    for sample in task.samples("test"):
        assert (json.loads(sample.input) if main.structured else sample.input) in rows
    assert task.config.app.exclude == ("/rows.jsonl",)
    assert list(snapshot(task).tree.files) == ["src/bot/review.py"]


def test_parquet_keeps_its_types_and_csv_is_text(make, tmp_path):
    extra = {"day": datetime.date(2026, 1, 2), "price": decimal.Decimal("1.25"), "gift": None}
    pl.DataFrame([{"id": row["id"], **extra, "label": row["label"]} for row in ORDERS]).write_parquet(
        "a.parquet"
    )
    task = make("--app", "app", "--entry", "bot.review:row", data="a.parquet")
    row = json.loads(task.samples("search")[0].input)
    assert row == {"id": row["id"] + 0, "day": "2026-01-02", "price": 1.25, "gift": None}

    settings = "[task]\nsearch = 'a.csv'\ninput = ['zip', 'note']\nlabel = 'label'\n"
    write(tmp_path, {"a.csv": "zip,note,label\n007,,a\n", "meta-harness.toml": settings})
    assert Workspace().read_task().samples("search")[0].input == "zip: 007"
    write(tmp_path, {"meta-harness.toml": f"{settings}[app]\ncommand = ['x']"})
    assert Workspace().read_task().samples("search")[0].input == '{"zip":"007","note":""}'


def test_the_apps_own_model_is_set_where_there_is_a_key(make, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    write(tmp_path, {"app/src/bot/index.py": "embed(model='text-embedding-3-small')"})
    write(tmp_path, {"app/tests/test_a.py": "model = 'gpt-4o'"})
    config = make("--app", "app", "--entry", "bot.review:text", "--check", "pytest -q").config
    found = [(model.provider, model.name) for model in config.all_models().values()]
    assert found == [("openai", "gpt-4o-mini"), ("openai", "text-embedding-3-small")]
    assert config.app.check == ("pytest", "-q")


def test_without_a_key_the_free_model_answers_to_the_apps_name(make):
    config = make("--app", "app", "--entry", "bot.review:text").config
    assert (config.model.provider, config.model.aliases, config.app.check) == ("local", ("gpt-4o-mini",), ())


def test_a_prompts_fields_are_the_inputs(make, tmp_path):
    write(tmp_path, {"p.md": 'Is {note} worth {{ Total }}? Reply {"a": 1} or \\boxed{answer}, \\frac{a}{b}'})
    task = make("--prompt", "p.md")
    assert task.datasets["main"].columns == ("note", "Total")
    assert list(snapshot(task).tree.files) == ["p.md"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--app app --entry bot.reveiw:text", "no module `bot.reveiw`. Try bot.review"),
        ("--app app --entry bot.review:txet", "no function `txet`. Try text"),
        ("--app app --entry bot.review:needs", "requires `client`, which is no input column"),
        ("--app app --entry bot.review:nothing", "has no parameter"),
        ("--app app --entry bot.review", "MODULE:FUNCTION"),
        ("--app app --entry built:run", "needs built.py, which no trial would have"),
        ("--app app --command built.py", "ignored by git: built.py"),
        ("--app app --entry bot.review:text --python nowhere", "no program"),
        ("--app app --entry bot.review:text --input mixed", "line 2: the input is text, but earlier ones"),
        ("--app nowhere --entry a:b", "not a folder"),
        ("--app app", "one of --entry"),
        ("--prompt unknown.txt", r"has the field \{customer\}"),
        ("--prompt leak.txt", "give the answer away"),
        ("--prompt leak.txt --app app", "the whole app"),
    ],
)
def test_mistakes_are_named_and_nothing_is_made(make, tmp_path, arguments, message):
    rows = [row | {"mixed": f"text {row['id']}" if row["id"] else [1]} for row in ORDERS]
    write(tmp_path, {"unknown.txt": "{note} {customer}", "leak.txt": "{note} {label}"})
    write(tmp_path / "app", {"built.py": "", ".gitignore": "built.py"})
    write(tmp_path, {"app/rows.jsonl": "\n".join(map(json.dumps, rows))})
    with pytest.raises(InputError, match=message):
        make(*arguments.split())
    assert not (tmp_path / "tuning").exists()
