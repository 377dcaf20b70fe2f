"""Data where it lives: folders, .gz, nested columns, chats, URLs and the Hugging Face Hub."""

import base64
import gzip
import hashlib
import http.server
import json
import sys
import threading
import tomllib
from pathlib import Path
from urllib.parse import unquote, urlsplit

import polars as pl
import pytest
import tomli_w
from click.testing import CliRunner
from huggingface_hub import constants
from PIL import Image

from meta_harness.cli.init import init
from meta_harness.core.config import load_config
from meta_harness.core.config.task import DatasetConfig, ReadingConfig
from meta_harness.errors import InputError
from meta_harness.inputs.datasets import remote, text_files
from meta_harness.inputs.datasets.load import load_dataset
from meta_harness.inputs.datasets.read import read_rows
from meta_harness.scaffold.examples import create_example
from meta_harness.workspace import Workspace
from tests.support.workspaces import ASK, harness

SHA = "ab" * 20
SHARDS = {path.name: path.read_bytes() for path in (Path(__file__).parent / "hub").glob("*.parquet")}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    return CliRunner().invoke(init, ("w", *arguments), catch_exceptions=False).output


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(word, count=20):
    return "text,label\n" + "".join(f"{word} row {n},{'ab'[n % 2]}\n" for n in range(count))


def load():
    return load_dataset(Path("w"), "main", load_config(Path("w")).all_datasets()["main"])


def sizes(dataset):
    return [len(dataset.splits[split]) for split in ("train", "search", "test")]


def pairs(name, config=None):
    rows = read_rows(Path(name), config or ReadingConfig(), categorical=False)
    return rows.frame.select("input", "cell").rows()


def chat(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


def test_a_folder_of_shards_serves_init_and_the_settings():
    write(
        {
            "d/train-0.csv.gz": gzip.compress(table("one").encode("utf-16")),
            "d/train-1.csv": "id,label,text\n7,b,other order\n",
            "d/dev/part.jsonl": lines({"text": f"dev {n}", "label": "ab"[n % 2]} for n in range(400)),
            "d/en_test.csv": table("last"),
            "d/README.md": "About",
            "d/latest.csv": table("unused"),
        }
    )
    direct = load_dataset(Path(), "main", DatasetConfig(train="d", search="d", test="d"))
    assert sizes(direct) == [21, 400, 20]
    assert (direct.splits["train"][-1].input, direct.splits["train"][-1].target) == ("other order", "b")
    assert "Not read: 'other'" in run("--data", "d", "--test-size", "6")
    assert sizes(load()) == [21, 300, 6]
    assert sorted(sample.target for sample in load().splits["test"]) == list("aaabbb")


@pytest.mark.parametrize("suffix", ["txt", "png"])
def test_subfolders_name_labels(suffix):
    for n in range(24):
        path = Path("d", "test" if n < 4 else "train", ("cat", "dog")[n % 2], f"test_{n}.{suffix}")
        write({path: f"a text, number {n}", "d/train/urls.txt": "x", "d/.git/a.json": "{}"})
        if suffix == "png":
            Image.new("L", (2, 2), n).save(path)
    run("--data", "d")
    data = load()
    assert (data.labels, sizes(data)) == (("cat", "dog"), [16, 4, 4])
    assert data.splits["test"][0].input.startswith("[file:" if suffix == "png" else "a text")
    assert "cat" not in "".join(sample.input for sample in data.splits["test"])


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_nested_columns(suffix):
    rows = [{"q": {"a.b": f"ask {n}"}, "answers": [f"x{n % 2}", "y"]} for n in range(600)]
    write({"a.jsonl": lines(rows)})
    pl.DataFrame(rows).write_parquet("a.parquet")
    pl.DataFrame([{key: repr(value) for key, value in row.items()} for row in rows]).write_csv("a.csv")
    found = pairs(f"a.{suffix}", ReadingConfig(input="q.a.b", label="answers.0"))
    assert found == [(f"ask {n}", f"x{n % 2}") for n in range(600)]
    run("--data", f"a.{suffix}", "--input", "q.a.b", "--label", "answers.0")
    assert load().labels == ("x0", "x1")


def test_a_chat_is_cut_before_its_last_reply():
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"id": 7}'}}
    shared = [{"from": who, "value": text} for who, text in (("human", "Hi"), ("GPT ", "Yes?"))]
    rows = [
        {"messages": chat("One", "Two", [{"type": "text", "text": "Three"}], "Four", "Thanks for Four")},
        {"messages": [*chat("Where?"), {"role": "assistant", "tool_calls": [call]}]},
    ]
    write({"a.jsonl": lines(rows), "b.json": json.dumps([{"conversations": shared, "system": "Be brief"}])})
    assert pairs("a.jsonl") == [
        ("user: One\nassistant: Two\nuser: Three", "Four"),
        ("Where?", '{"name":"find","arguments":{"id":7}}'),
    ]
    assert pairs("b.json") == [("system: Be brief\nuser: Hi", "Yes?")]
    ((given, _),) = pairs("b.json", ReadingConfig().for_app())
    assert json.loads(given) == [{"role": "system", "content": "Be brief"}, *chat("Hi")]
    write({"c.jsonl": lines([{"messages": chat("Hi", "Go away"), "label": "rude"}])})
    ((given, label),) = pairs("c.jsonl", ReadingConfig(input="messages"))
    assert (json.loads(given), label) == (chat("Hi", "Go away"), "rude")


def test_a_lone_line_is_one_chat_unless_its_messages_have_the_columns():
    write({"a.jsonl": lines([{"messages": chat("Hi", "Yes?")}])})
    write({"b.jsonl": lines([{"conversations": [{"from": "human", "value": "Hi"}], "label": "greet"}])})
    write({"c.jsonl": lines([{"mails": [{"from": "Ann", "text": "Hi", "label": "greet"}]}])})
    assert pairs("a.jsonl") == [("Hi", "Yes?")]
    assert [label for _, label in pairs("b.jsonl", ReadingConfig(input="conversations"))] == ["greet"]
    assert pairs("c.jsonl") == [("Hi", "greet")]
    assert pairs("a.jsonl", ReadingConfig(input="content", label="role")) == [
        ("Hi", "user"),
        ("Yes?", "assistant"),
    ]


def evaluate(root, model, query):
    settings = tomllib.loads((file := root / "meta-harness.toml").read_text())
    settings["model"] = {"provider": "openai", "name": "scripted", "base_url": model.url}
    if "app" not in settings:
        (root / "ask.py").write_text(harness(ASK))
        settings["search"] = {"seeds": ["ask.py"]}
    file.write_text(tomli_w.dumps(settings | {"sandbox": {"kind": "local"}}))
    with Workspace(root).open() as opened:
        opened.evaluate_pending()
        return opened.results.analysis.rows(query)


@pytest.mark.parametrize("kind", ["app", "prompt"])
def test_an_app_gets_messages_and_a_prompt_text(tmp_path, model, kind):
    write(
        {
            "a.jsonl": lines({"messages": chat("Hi", "Yes?", f"say {n}", f"{n}!")} for n in range(10)),
            "app/bot.py": "def answer(history):\n    return history[-1]['content'][4:] + '!'\n",
            "prompt.txt": "Go on:\n{messages}",
        }
    )
    model.reply = lambda prompt: prompt.partition("assistant: Yes?\nuser: say ")[2][:1] + "!"
    app = ("--app", "app", "--entry", "bot:answer", "--python", sys.executable)
    run("--data", "a.jsonl", *(app if kind == "app" else ("--prompt", "prompt.txt")))
    assert load_config(Path("w")).task.domain == "custom"
    assert evaluate(tmp_path / "w", model, "select distinct score from trials") == [{"score": 1}]


def test_the_chats_example_runs(tmp_path, model):
    asked = []
    model.reply = lambda prompt: asked.append(prompt) or "book"
    create_example(tmp_path, "chats", free=True)
    assert evaluate(tmp_path, model, "select count(*) n, avg(score) s from trials") == [{"n": 16, "s": 0.25}]
    assert all(prompt.splitlines()[-1].startswith("user: ") for prompt in asked if "bicycle" in prompt)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (("sql", "--database", "a.csv"), {"scorer": "sql", "database": "../a.csv"}),
        (("numeric",), {"scorer": "numeric"}),
        (("mine.py:score",), {"scorer": "../mine.py:score"}),
        (("judge", "--rubric", "Is it kind?"), {"scorer": "judge", "rubric": "Is it kind?"}),
    ],
)
def test_a_scorer_can_be_chosen(options, expected):
    write({"a.csv": table("a").replace(",a\n", ",1\n").replace(",b\n", ",2\n"), "mine.py": ""})
    run("--data", "a.csv", "--scorer", *options)
    config = load_config(Path("w"))
    assert (config.task.domain, config.custom.model_dump(exclude_unset=True)) == ("custom", expected)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.csv.gz": gzip.compress(table("a", 900).encode())}, "a.csv.gz", "unpacks to over"),
        ({"a.csv.gz": gzip.compress(table("a").encode())[:-9]}, "a.csv.gz", "cannot be unpacked"),
        ({"d/README.md": ""}, "d", "holds no data"),
        ({"d/x/train.csv": "", "d/y/train.csv": ""}, "d", "not shards"),
        ({"d/x/a.txt": "", "d/y/a.png": ""}, "d", "both texts"),
        ({"a.jsonl": '{"m": {"y": 1}}'}, "a.jsonl --input m --label m.y", "give the answer away"),
        ({"a.jsonl": '{"t": "a", "m": {"y": 1}}'}, "a.jsonl --input t --label m.z", "no column 'm.z'"),
        ({"a.jsonl": lines([{"messages": chat("a", "b")}, {"messages": 3}])}, "a.jsonl", "line 2: .*list"),
        ({}, "a.csv --scorer exct", "one of exact"),
        ({}, "a.csv --scorer judge", "--rubric"),
        ({}, "a.csv --subset x", "Hugging Face"),
        ({}, "s3://key:secret@bucket/a.csv", "^s3:// is not fetched"),
    ],
)
def test_bad_sources_make_nothing(monkeypatch, files, options, message):
    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 5000)
    write(files)
    with pytest.raises(InputError, match=message):
        run("--data", *options.split())
    assert not Path("w").exists()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Answers from `routes`, of a status, headers and a body by path. It stands in for the Hub too."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests.append((self.path, self.headers.get("Authorization")))
            missing = (
                404,
                {"X-Error-Code": "RevisionNotFound" if "/revision/" in self.path else "RepoNotFound"},
                b"",
            )
            status, headers, body = served.routes.get(unquote(urlsplit(self.path).path), missing)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.routes, served.requests, served.host = {}, [], f"127.0.0.1:{served.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        endpoint = f"http://{served.host}"
        for name, value in {
            "ENDPOINT": endpoint,
            # The client builds this from its endpoint on import.
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=served.serve_forever, args=(0.01,)).start()
        yield served
        served.shutdown()


def test_a_url_s_credentials_are_sent_and_never_shown(server, monkeypatch):
    named = {"Content-Disposition": 'attachment; filename="../rows.csv.gz"'}
    server.routes = {
        "/SECRET/export": (302, {"Location": "/file?sig=SECRET"}, b""),
        "/file": (200, named, gzip.compress(table("a").encode())),
        "/page.csv": (200, {"Content-Type": "text/html"}, b"<html>"),
        "/bad.jsonl": (200, {}, b"{]\n{]"),
        "/endless.csv": (200, {"Content-Length": None}, b"a" * 6000),
        "/short.csv": (200, {"Content-Length": 900}, table("a").encode()),
    }
    monkeypatch.setattr(remote, "MAX_FILE_BYTES", 5000)
    url = f"http://me:SECRET@{server.host}/{{}}?token=SECRET".format
    problems = {"none.csv": "status 404", "page.csv": "web page", "bad.jsonl": r"^bad\.jsonl, line 1"}
    for name, message in (problems | {"endless.csv": "is over", "short.csv": "failed"}).items():
        with pytest.raises(InputError, match=message) as caught:
            run("--data", url(name))
        assert "SECRET" not in str(caught.value)
    output = run("--data", url("SECRET/export"))
    assert sum(sizes(load())) == 20
    assert server.requests[-2][1] == "Basic " + base64.b64encode(b"me:SECRET").decode()
    assert "SECRET" not in output + "".join(path.read_text() for path in Path("w").rglob("*.*"))
    with pytest.raises(InputError, match=r"^The settings name files"):
        load_dataset(Path("w"), "main", DatasetConfig(search=url("a.csv")))


def test_downloaded_rows_cannot_name_this_machine_s_files(server, tmp_path):
    Image.new("L", (2, 2)).save("mine.png")
    for cell in ("mine.png", tmp_path / "mine.png"):
        server.routes = {"/a.csv": (200, {}, f"image,label\n{cell},a\n".encode())}
        with pytest.raises(InputError, match="there is no file"):
            run("--data", f"http://{server.host}/a.csv", "--input", "image")


def publish(server, files, card):
    siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
    info = json.dumps({"id": "acme/reviews", "sha": SHA, "siblings": siblings, "cardData": card}).encode()
    server.routes = {f"/api/datasets/acme/reviews{end}": (200, {}, info) for end in ("", "/revision/v1")}
    for name, data in files.items():
        headers = {"X-Repo-Commit": SHA, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        server.routes[f"/datasets/acme/reviews/resolve/{SHA}/{name}"] = (200, headers, data)


def test_a_hub_dataset_is_pinned_named_and_credited(server):
    splits = {"train": "train", "validation_matched": "validation", "test": "test", "extra": "extra"}
    configs = [
        {
            "config_name": subset,
            "data_files": [{"split": name, "path": f"{subset}/{stem}-*"} for name, stem in splits.items()],
        }
        for subset in ("en", "fr")
    ]
    files = {f"{subset}/{name}": data for subset in ("en", "fr") for name, data in SHARDS.items()}
    publish(server, files | {"en/extra-0.parquet": b"x"}, {"license": ["mit"], "configs": configs})
    server.routes["/api/datasets/acme/gated"] = (403, {"X-Error-Code": "GatedRepo"}, b"")
    for options, message in {
        "reviews": "--subset, one of en, fr",
        "reviews#none --subset en": "has the splits train",
        "reviews@v9": "no revision 'v9'",
        "absent": "There is no dataset",
        "gated": "is gated",
    }.items():
        with pytest.raises(InputError, match=message):
            run("--data", *f"hf://datasets/acme/{options}".split())
    output = run("--data", "hf://datasets/acme/reviews@v1", "--subset", "en")
    assert "has no labels" in output and "'validation' is test" in output and "Not read: extra" in output
    data = load()
    assert sizes(data) == [32, 8, 10]
    found = {(sample.input.split()[-1], sample.target) for split in data.splits.values() for sample in split}
    assert found == {("bad", "negative"), ("good", "positive")}
    credit = Path("w/splits/README.md").read_text()
    assert f"acme/reviews@{SHA}" in credit and "Licence: mit" in credit
    assert not any("/fr/" in path or "extra" in path for path, _ in server.requests)


@pytest.mark.parametrize(
    ("end", "total"), [("", 50), ("#train", 40), ("/data/train-00000-of-00002.parquet", 20)]
)
def test_a_hub_dataset_with_no_card_is_split_by_its_file_names(server, end, total):
    publish(server, {f"data/{name}": data for name, data in SHARDS.items()} | {"README.md": b""}, None)
    run("--data", f"hf://datasets/acme/reviews{end}", "--label", "topics" if end else "label")
    assert (sum(sizes(load())), load().labels) == (
        total,
        ("food", "price") if end else ("negative", "positive"),
    )
