"""Images and PDFs as inputs, from a file's column to the model, the proposer, the viewer and a release."""

import asyncio
import hashlib
import io
import json
import re
import shutil
import subprocess
import sys
import tomllib
from base64 import b64decode, b64encode
from pathlib import Path

import polars as pl
import pytest
from PIL import Image

from meta_harness.core import media
from meta_harness.core.config.task import DatasetConfig
from meta_harness.errors import BudgetExhaustedError, InputError, ProviderRefusedError
from meta_harness.evaluation.project import Project
from meta_harness.inputs.datasets.load import load_dataset
from meta_harness.models.hosted import Transport
from meta_harness.proposer.agent.conversation import Conversation
from meta_harness.proposer.checks.leakage import Leakage, Text
from meta_harness.proposer.context import ProposerContext
from meta_harness.proposer.folder import ProposerFolder
from meta_harness.proposer.tools.toolbox import EDITOR, Toolbox
from meta_harness.records import Sample
from meta_harness.release.export import export_harness
from meta_harness.scaffold.examples import create_example
from meta_harness.viewer.report import write_report
from meta_harness.workspace import Workspace
from tests.support import model_dialects
from tests.support.messages_server import KEY, MessagesServer, Turn, call, proposal, text
from tests.support.proposals import run_proposer
from tests.support.releases import promote, served
from tests.support.small_context import HARNESS
from tests.support.workspaces import Folder

COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255)}
FIRST = {"train": 10, "search": 20, "test": 30}


def picture(width, colour="red", form="PNG", **options):
    Image.new("RGB", (width, 16), COLOURS[colour]).save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def colour_of(data):
    [page] = media.pictures(data, 32)
    red, _, blue = Image.open(io.BytesIO(page.data)).getpixel((3, 3))
    return "red" if red > blue else "blue"


def file_in(part):
    """The bytes of a part that has the form which its API documents."""
    match part:
        case {"type": "image" | "document" as kind, "source": {"type": "base64", "media_type": stated}}:
            url, is_pdf = f"data:{stated};base64,{part['source']['data']}", kind == "document"
        case {"type": "image_url", "image_url": {"url": url}} | {
            "type": "input_image",
            "image_url": url,
            "detail": _,
        }:
            is_pdf = False
        case {"type": "file", "file": {"filename": _, "file_data": url}} | {
            "type": "input_file",
            "filename": _,
            "file_data": url,
        }:
            is_pdf = True
        case _:
            return None
    stated, _, text = url.removeprefix("data:").partition(";base64,")
    data = b64decode(text)
    assert stated == ("application/pdf" if is_pdf else Image.open(io.BytesIO(data)).get_format_mimetype())
    return data


@pytest.fixture
def seen(model, monkeypatch):
    """Gives the loopback model vision: a file reads as `<SHA256>`. Holds the files by that digest."""
    files = {}

    def as_text(value):
        if isinstance(value, list):
            return list(map(as_text, value))
        if not isinstance(value, dict):
            return value
        if data := file_in(value):
            files[digest := hashlib.sha256(data).hexdigest()] = data
            return {"type": "text", "text": f"<{digest}>"}
        value = {key: as_text(each) for key, each in value.items()}
        is_parts = value.get("role") == "user" and isinstance(value["content"], list)
        return value | {"content": model_dialects.text_of(value["content"])} if is_parts else value

    admit = model._admit
    monkeypatch.setattr(
        model, "_admit", lambda dialect, body, headers: admit(dialect, as_text(body), headers)
    )
    model.reply = lambda prompt: colour_of(files[shown[-1]]) if (shown := shown_in(prompt)) else "nothing"
    return files


def shown_in(prompt):
    return re.findall(r"<([0-9a-f]{64})>", prompt)


def with_scans(folder, place=None):
    """Each split has a red PNG, a blue JPEG and a blue PDF. Returns their names in the store, by split."""
    place, names = place or folder.root / "scans", {}
    place.mkdir()
    for split, width in FIRST.items():
        rows = [
            (f"{split}.png", "red", "PNG"),
            (f"{split}.JPG", "blue", "JPEG"),
            (f"{split}.pdf", "blue", "PDF"),
        ]
        for name, colour, form in rows:
            (place / name).write_bytes(data := picture(width, colour, form))
            names.setdefault(split, []).append(media.name_of(data, name))
        lines = [f"{place / name},{colour}" for name, colour, _ in rows]
        (folder.root / f"{split}.csv").write_text("\n".join(["text,category", *lines]))
    return names


def test_every_source_gives_the_same_samples_and_a_copy_is_not_sealed(tmp_path):
    red, blue = picture(8), picture(8, "blue")
    for name, data in (("a.png", red), ("b.png", blue), ("renamed.png", red)):
        (tmp_path / name).write_bytes(data)
    columns = {
        "paths": ["a.png", str(tmp_path / "b.png")],
        "bytes": [red, blue],
        "structs": [{"bytes": red, "path": "x.png"}, {"bytes": None, "path": "b.png"}],
        "urls": [f"data:image/png;base64,{b64encode(each).decode()}" for each in (red, blue)],
    }
    (tmp_path / "c.png").write_bytes(picture(9))
    pl.DataFrame({"image": ["renamed.png", "c.png"], "label": ["x", "x"]}).write_csv(tmp_path / "test.csv")
    found = []
    for name, cells in columns.items():
        pl.DataFrame({"image": cells, "label": ["x", "y"]}).write_parquet(tmp_path / f"{name}.parquet")
        dataset = load_dataset(tmp_path, "main", DatasetConfig(search=f"{name}.parquet", test="test.csv"))
        assert [dataset.files.read(*media.names_in(s.input)) for s in dataset.splits["search"]] == [red, blue]
        assert len(dataset.splits["test"]) == 1
        found.append(dataset.splits)
    assert all(splits == found[0] for splits in found)


def test_a_label_that_is_edited_while_the_files_are_read_is_not_missed(tmp_path, monkeypatch):
    with_scans(folder := Folder(tmp_path, "http://127.0.0.1:9"))
    read, rows = Project.datasets, tmp_path / "search.csv"

    def read_then_edit(project):
        datasets = read(project)
        rows.write_text(rows.read_text().replace(",red", ",blue"))
        return datasets

    with monkeypatch.context() as patch:
        patch.setattr(Project, "datasets", read_then_edit)
        Project(tmp_path).load()
    assert folder.sql("select distinct target from samples where split = 'search'") == [("blue",)]


def test_a_bad_file_names_its_row_and_text_stays_text(tmp_path):
    def load(*cells, **settings):
        pl.DataFrame({"text": cells, "label": ["x"] * len(cells)}).write_csv(tmp_path / "rows.csv")
        return load_dataset(tmp_path, "main", DatasetConfig(search="rows.csv", input="text", **settings))

    (tmp_path / "a.png").write_bytes(picture(8))
    (tmp_path / "page.png").write_text("<html>")
    (tmp_path / "cut.jpg").write_bytes(picture(900, form="JPEG")[:-100])
    with pytest.raises(InputError, match=r"row 3: there is no file 'b\.png'"):
        load("a.png", "b.png")
    with pytest.raises(InputError, match=r"row 3: page\.png is no PNG"):
        load("a.png", "page.png")
    files = load("cut.jpg").files
    with pytest.raises(InputError, match=r"row 2: cut\.jpg cannot be opened"):
        files.read(*files.sources)
    assert load("a.png", "see the scan", "it broke").files is None
    assert load("a.png", "b.png", file_inputs=False).splits["search"][0].input == "a.png"


def test_an_image_is_brought_within_the_limits():
    def sent(data):
        return [Image.open(io.BytesIO(each.data)) for each in media.for_model(data)]

    assert media.for_model(small := picture(2000)) == [("image/png", small)]
    assert [each.size for each in sent(picture(8000))] == [(2000, 4)]
    (turned := Image.Exif())[0x0112] = 6
    assert [each.size for each in sent(picture(40, form="JPEG", exif=turned))] == [(16, 40)]
    fax = picture(8, form="TIFF", save_all=True, append_images=[Image.new("1", (9, 9))])
    assert [(each.format, each.size) for each in sent(fax)] == [("PNG", (8, 16)), ("PNG", (9, 9))]
    long = picture(8, form="PDF", save_all=True, append_images=[Image.new("1", (9, 9))] * 100)
    with pytest.raises(InputError, match="101 pages"):
        media.check(long, "It")


@pytest.mark.parametrize("api", ["messages", "chat", "responses"])
def test_the_model_sees_the_sample_and_train_files_and_no_others(folder, model, seen, api):
    names = with_scans(folder)
    settings = (
        {"provider": "anthropic", "base_url": model.anthropic_url} if api == "messages" else {"api": api}
    )
    folder.configure(model=settings)
    others = "".join(map(media.reference, [*names["test"], names["search"][0]]))
    body = f"""
    def solve(self, query):
        assert self.read_file(query)
        try:
            self.read_file({media.reference(names["test"][0])!r})
        except RequestError:
            return {{"label": self.model({others!r} + query, system=self.examples[0].input)}}
    """
    with folder.open() as run:
        ProposerFolder(run.results)  # So that the sealed files are in the store.
    assert folder.evaluate("few", body)["score"] == 1
    assert set(seen) == set(map(media.sha256_of, [names["train"][0], *names["search"]]))
    assert sorted(len(shown_in(prompt)) for prompt in model.prompts if shown_in(prompt)) == [2, 2, 3]
    paid = len(model.requests)
    assert folder.evaluate("again", body + "\n    limit = 1")["score"] == 1
    assert len(model.requests) == paid


def test_a_server_without_pdfs_gets_pages_and_one_without_vision_blames_no_candidate(folder, model, seen):
    with_scans(folder)
    admit, refused = model._admit, {'"file"': "invalid message format"}

    def strict(dialect, body, headers):
        for part, complaint in refused.items():
            model_dialects.require(f'"type": {part}' not in json.dumps(body), complaint)
        return admit(dialect, body, headers)

    model._admit = strict
    assert folder.evaluate("ask")["score"] == 1
    refused['"image_url"'] = "This model has no vision."
    with pytest.raises(ProviderRefusedError, match="trivial request with an image"):
        folder.run_trials("other", 'def solve(self, query): return {"label": self.model(query + "?")}')
    assert not folder.sql("from trials where candidate = 'other' and split = 'search'")


def test_a_model_whose_images_ollama_drops_gets_no_score(folder, model, seen, monkeypatch):
    with_scans(folder)
    post = Transport.post

    async def as_ollama(self, url, *arguments, **options):
        if url == f"{model.anthropic_url}/api/show":
            return {"capabilities": ["completion"]}
        return await post(self, url, *arguments, **options) | {"system_fingerprint": "fp_ollama"}

    monkeypatch.setattr(Transport, "post", as_ollama)
    with pytest.raises(ProviderRefusedError, match="has no vision"):
        folder.run_trials("ask")


def test_a_call_whose_images_could_pass_the_budget_is_not_sent(folder, model, seen):
    with_scans(folder)
    folder.configure(model={"price": {"input": 100, "output": 0}}, budget={"usd": 0.5})
    with pytest.raises(BudgetExhaustedError):
        folder.run_trials("ask")
    assert not seen


APP = """
import base64, json, os, urllib.request

def classify(path):
    data = base64.b64encode(open(path, "rb").read()).decode()
    kind = {"png": "image/png", "jpg": "image/jpeg", "pdf": "application/pdf"}[path[-3:]]
    source = {"type": "base64", "media_type": kind, "data": data}
    content = [{"type": "document" if "pdf" in kind else "image", "source": source}]
    body = {"model": "scripted", "max_tokens": 9, "messages": [{"role": "user", "content": content}]}
    request = urllib.request.Request(
        os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages",
        json.dumps(body).encode(),
        {"x-api-key": os.environ["ANTHROPIC_API_KEY"], "anthropic-version": "2023-06-01"},
    )
    return json.load(urllib.request.urlopen(request))["content"][0]["text"]
"""


def test_an_app_reads_a_file_and_its_request_is_traced_by_reference(app, model, seen, sandbox_config):
    names = with_scans(app, app.app / "scans")
    app.edit({"bot/triage.py": APP})
    app.commit()
    # Forwarded in one sandbox, and translated in the other.
    provider = "anthropic" if sandbox_config.kind == "local" else "openai"
    url = model.url if provider == "openai" else model.anthropic_url
    app.configure(
        model={"provider": provider, "base_url": url},
        sandbox=sandbox_config.model_dump(include={"kind", "image"}),
    )
    assert app.baseline()["score"] == 1
    assert sorted(app.sql("select input from steps where kind = 'model'")) == sorted(
        (media.reference(name),) for name in names["search"]
    )
    with app.open() as run:
        kept = [path for path in run.results.resolve("baseline").tree.files if path.startswith("scans/")]
    assert sorted(kept) == ["scans/train.JPG", "scans/train.pdf", "scans/train.png"]


def test_the_example_runs_and_its_files_are_shown_unless_sealed(tmp_path, model, seen):
    folder = Folder(tmp_path / "ours", model.url)
    create_example(root := tmp_path / "invoices", "invoices", free=True)
    folder.root, own = root, tomllib.loads((root / "meta-harness.toml").read_text())
    folder.settings |= {"task": own["task"], "custom": own["custom"], "search": {}}
    folder.configure()
    splits = Workspace(root).datasets()["main"].splits
    names = {split: [media.names_in(each.input)[0] for each in samples] for split, samples in splits.items()}
    labels = {
        media.sha256_of(*media.names_in(each.input)): json.loads(each.target) for each in splits["search"]
    }

    def read(prompt):
        fields = labels.get([None, *shown_in(prompt)][-1])
        return json.dumps(fields | {"items": fields["items"][::-1], "total": 0}) if fields else "yes"

    model.reply = read
    with folder.open() as run:
        run.loop.wait(run.evaluator.evaluate(run.results.resolve("few_shot")))
        assert 0.8 < run.results.analysis.named("result", candidate="few_shot")[0]["score"] < 1
        assert len(shown_in(model.prompts[-1])) == 4
        context = ProposerContext(run.evaluator, ProposerFolder(run.results), 1)
        assert {path.name for path in (root / "view/files").iterdir()} == {*names["train"], *names["search"]}
        assert "`files/NAME`" in context.instructions

        def look(name):
            return run.loop.wait(Toolbox(context).look(EDITOR, {"command": "view", "path": f"files/{name}"}))

        assert not look(names["test"][0])
        conversation = Conversation("model", "", [])
        conversation.add_images(conversation.keep_images(look(names["search"][0]), []))
        [message] = conversation.request(1, None, recurs=False).messages
        assert [media.kind_of(each.read()) for each in message["files"]] == ["png"]
        assert 3_136 < conversation.likely_tokens < 4_000
    write_report(root, tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text()
    assert '<figure><img src="data:image/png;base64,' in report
    assert not any(name[:8] in report for name in names["test"])


async def test_the_agent_is_sent_a_page_that_it_views(small_context, monkeypatch):
    monkeypatch.setenv("PROPOSER_KEY", KEY)
    view = Turn(call(EDITOR, command="view", path="files/scan.pdf", view_range=[2, 2]))
    async with MessagesServer([view, Turn(*proposal("new", HARNESS, "seed")), Turn(text("Done."))]) as server:
        price = {"input": 10, "output": 10}
        context = small_context(kind="claude", base_url=server.url, api_key_env="PROPOSER_KEY", price=price)
        pages = picture(16, form="PDF", save_all=True, append_images=[Image.new("RGB", (9, 9), "blue")] * 2)
        context.input_file = {"scan.pdf": pages}.get
        await run_proposer(context)
    assert [colour_of(file_in(each)) for each in server.requests[1]["messages"][-1]["content"]] == ["blue"]
    assert context.details("tool")[0]["paths"] == ["files/scan.pdf"]


def test_a_proposal_may_not_know_a_search_file_by_its_digest():
    name = media.name_of(picture(8), "")
    leakage = Leakage([Sample("one", "main", "search", media.reference(name), "red", ("red",))], [], [])
    (table := Text()).add_data(f"{name[:10]},red".encode())
    assert leakage.problems(table, Text())


async def test_a_release_and_an_export_take_files_when_the_originals_are_gone(folder, model, seen, tmp_path):
    names = with_scans(folder, tmp_path / "elsewhere")
    body = 'def solve(self, query): return {"label": self.model(self.examples[0].input + query)}'
    await asyncio.to_thread(folder.evaluate, "few", body)
    await asyncio.to_thread(promote, folder, "few", force=True)
    export_harness(Workspace(folder.root), "few", out := tmp_path / "export")
    assert {path.name for path in (out / "files").iterdir()} == set(names["train"])
    shutil.rmtree(tmp_path / "elsewhere")
    (scan := tmp_path / "new.pdf").write_bytes(picture(50, "blue", "PDF"))
    async with served(folder) as client:
        url = f"data:application/pdf;base64,{b64encode(scan.read_bytes()).decode()}"
        assert (await client.until(200, url))["label"] == "blue"
        large = io.BytesIO(picture(50) + bytes(2_000_000))
        reply = await client.send("POST", "/predict", data=large, headers={"Content-Type": "image/png"})
        assert reply[1]["label"] == "red"
        for given in (str(scan), media.reference(names["test"][0]), f"data:image/png;base64,{'A' * 40}"):
            assert (await client.predict(given))[0] == 400
    # Without meta-harness: only its libraries are on the path.
    libraries = {"PYTHONPATH": str(Path(Image.__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, "-S", out / "predict.py", scan], capture_output=True, env=libraries
    )
    assert json.loads(done.stdout or "null") == {"label": "blue"}, done.stderr
    assert len(shown_in(model.prompts[-1])) == 2
