import asyncio
import json
import re
import threading
from html import unescape
from xml.etree import ElementTree

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from meta_harness.viewer import candidates, report
from meta_harness.viewer.pages import PAGES
from meta_harness.viewer.rendering import progress_svg
from meta_harness.viewer.server import Viewer
from meta_harness.workspace import Workspace
from tests.support.custom import Desk
from tests.support.viewer import get, markup, serving


def crawl(site):
    """The text of each page that links lead to, with one trace of each candidate."""
    texts, waiting, traced = {}, ["/"], {"/sql"}
    while waiting:
        path = waiting.pop()
        kind = re.split(r"(?<=/sql)|&sample|\?id=|&other=|#", path)[0]
        if kind not in traced:
            traced.add(kind)
            status, texts[path] = get(site + path)
            assert status == 200, path
            waiting += map(unescape, re.findall(r'href="\.(/[^"]*)"', texts[path]))
    return texts


def test_no_page_holds_a_sealed_row_or_what_grades_a_task(history, site):
    texts = crawl(site)
    assert {path.partition("?")[0] for path in texts} == {
        *("/", "/lineage", "/grid", "/candidate", "/trace", "/iteration", "/api/trace"),
        *("/sample", "/compare", "/candidates", "/history", "/release"),
    }
    everything = "".join(texts.values())
    assert "search ticket" in everything and "may quote the task" in everything
    sealed = [sample for (sample,) in history.sql("select sample_id from samples where split = 'test'")]
    assert [secret for secret in ("test ticket", "HIDDEN_TEST", *sealed) if secret in everything] == []


@pytest.mark.parametrize("page", ["trace", "api/trace"])
def test_a_sealed_trial_reads_as_one_that_does_not_exist(history, site, page):
    [(sealed,)] = history.sql("select min(sample_id) from trials where split = 'test' and candidate = 'ask'")
    replies = {get(f"{site}/{page}?candidate=ask&sample={sample}") for sample in (sealed, sealed[:8], "none")}
    assert [status for status, _ in replies] == [404]


def test_the_api_gives_a_trial_with_its_steps(history, site):
    [(sample,)] = history.sql("select sample_id from samples where starts_with(input, 'search ticket 1 ')")
    status, text = get(f"{site}/api/trace?candidate=ask&sample={sample[:8]}")
    trial = json.loads(text)
    assert (status, trial["sample_id"], trial["target"], trial["score"]) == (200, sample, "login", 0)
    assert [(step["kind"], step["output"]) for step in trial["steps"]] == [("model", markup("reply"))]
    assert "Learning" in get(f"{site}/trace?candidate=careful&sample=learn")[1]


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/api/trace", 400, "needs `candidate=`"),
        ("/api/trace?candidate=carefull", 404, "Try careful"),
        ("/api/trace?candidate=%00%ff'", 404, "no candidate"),
        ("/api/trace?candidate=ask&repeat=-1", 400, "whole number"),
        ("/api/trace?candidate=ask&repeat=1", 404, "no such trial"),
        ("/candidate?name=%3Cb%3E", 404, "<code>&lt;b&gt;</code>"),
        ("/compare?candidate=ask&other=carefull", 404, '"./compare?candidate=ask&amp;other=careful"'),
        ("/grid?page=999999999", 404, "no page"),
        ("/grid?show=test", 400, "must be one of"),
        ("/iteration?number=7", 404, "no iteration 7"),
    ],
)
def test_a_bad_address_is_explained(site, path, status, words):
    got, text = get(site + path)
    assert got == status
    assert words in (json.loads(text)["error"] if "api" in path else text)


def test_an_empty_workspace_has_pages_and_a_broken_one_a_message(folder):
    with serving(folder.root) as site:
        assert "No trial yet" in crawl(site)["/grid"]
        assert report.write_report(folder.root, folder.root / "report.html") == 5
        (folder.root / "test.csv").write_text("secret,columns\n1,2\n")
        status, text = get(site)
        assert (status, "cannot be read" in text, "secret" in text) == (500, True, False)


def test_a_damaged_store_gives_the_error_as_json(folder):
    folder.run_trials("ask")
    next(folder.root.glob("store/tables/*/steps/ask-*")).write_bytes(b"PAR1")
    with serving(folder.root) as site:
        status, text = get(f"{site}/api/trace?candidate=ask")
    assert (status, "Could not read the store" in json.loads(text)["error"]) == (500, True)


def test_a_domain_without_labels_with_repeats_and_partial_credit(tmp_path, model):
    code = "def score(case, output):\n    return int(case.input) / 2"
    desk = Desk(tmp_path / "desk", model.url, [{"q": str(n)} for n in range(3)], code, scorer="own.py:score")
    desk.configure(search={"repeats": 2})
    desk.run_trials("echo")
    with serving(desk.root) as site:
        texts = crawl(site)
        assert "repeat 1" in get(f"{site}/trace?candidate=echo&repeat=1")[1]
    assert sorted(re.findall(r'<td><a class="(\w+)"', texts["/grid"])) == ["part", "right", "wrong"]
    assert "Wrong answer" in texts["/candidate?name=echo"]


async def test_a_slow_page_leaves_the_event_loop_free(history, monkeypatch):
    begun, released = threading.Event(), threading.Event()

    def slow(reader, query):
        begun.set()
        assert released.wait(30)
        return candidates.lineage(reader, query)

    monkeypatch.setitem(PAGES, "lineage", slow)
    application = web.Application()
    application.add_routes(Viewer(history.root).routes())
    async with TestClient(TestServer(application)) as client:
        waiting = asyncio.ensure_future(client.get("/lineage"))
        await asyncio.to_thread(begun.wait, 30)
        released.set()
        reply = await waiting
    assert reply.status == 200
    assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
    assert "unsafe" not in reply.headers["Content-Security-Policy"]


def test_a_report_leaves_out_the_pages_that_do_not_fit(history, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_BYTES", 90_000)
    monkeypatch.setattr(report, "_TRACES", 3)
    out = tmp_path / "report.html"
    count = report.write_report(history.root, out)
    text = out.read_text("utf-8")
    assert out.stat().st_size <= 90_000 and 5 <= count < 20
    assert set(re.findall(r'href="#([^"]+)"', text)) <= set(re.findall(r'<article id="([^"]+)"', text))


def test_the_progress_chart_stands_alone(history):
    with Workspace(history.root).analysis() as analysis:
        chart = ElementTree.fromstring(progress_svg(analysis))
    titles = [title.text.partition(",")[0] for title in chart.iterfind(".//{*}title")]
    assert titles == ["ask: 33.3%", "careful: 91.7%"]
    seed, child = (float(dot.get("cy")) for dot in chart.iterfind(".//{*}circle"))
    assert 0 < child < seed < float(chart.get("height"))
