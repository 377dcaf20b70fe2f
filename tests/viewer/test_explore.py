"""Finding samples, comparing candidates, traces side by side, paging, Back and wrong addresses."""

import re

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meta_harness.evaluation.statistics import ALPHA, compare, load_terms
from meta_harness.records import Candidate, Grade, Step, Tree, Trial
from meta_harness.serving import server
from meta_harness.store.login import password
from meta_harness.store.trials import TrialWriter
from meta_harness.viewer import comparison, samples
from meta_harness.viewer.marks import differences, excerpt
from meta_harness.viewer.paging import Paging
from meta_harness.viewer.reader import reading
from meta_harness.viewer.traces import align, marked
from meta_harness.workspace import Workspace
from tests.support.viewer import get, markup, serving
from tests.support.workspaces import Folder, harness, write_rows

TEXTS = [
    "我的信用卡还没有到",
    "カードが届きません ＡＴＭ",
    "Die STRASSE in Köln",
    "ΟΔΥΣΣΕΎΣ asks",
    "cafe\u0301 100% sure_thing",
    "two\n  lines",
    markup("input"),
    *(f"ticket number {n}" for n in range(53)),
]


def steps_of(name, sample, repeat):
    prompt = "\n".join([*(f"Rule {n}." for n in range(40)), f"Be {name} about it.", sample.input])
    first = [Step("retrieve", sample.input, "nothing")] if name == "new" else []
    return [
        *first,
        Step("state", None, "ready"),
        Step("model", prompt, f"{markup('reply')} {repeat}", 0.1, 9, 1),
    ]


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """60 samples, twice each. `old` is right on 20, and `new` on the other 40 but for one repeat."""
    folder = Folder(tmp_path_factory.mktemp("explore") / "desk", "http://127.0.0.1:9/v1")
    write_rows(folder.root / "search.csv", [(text, "login") for text in TEXTS])
    folder.configure(search={"repeats": 2})
    with folder.open() as run:
        for name, count in (("old", 60), ("new", 60), ("begun", 3)):
            candidate = Candidate(name, Tree.of(harness(f"NAME = {name!r}")), None, "", "claude", 1)
            run.results.register([(candidate, None)])
            writer = TrialWriter(run.results.store, candidate, run.results.task.scope.setups)
            for sample in run.results.task.datasets["main"].splits["search"]:
                n = [text[-3:] for text in TEXTS].index(sample.input[-3:])
                for repeat in range(2 * (n < count)):
                    is_right = (n < 20) == (name == "old") and (n, repeat) != (59, 1)
                    answer = "login" if is_right else "Perplexed" if n == 0 else "billing"
                    grade = Grade("ok", float(is_right), answer, (answer,))
                    writer.add(Trial(sample, repeat, grade, steps_of(name, sample, repeat), None, 0, 0))
            writer.flush()
    return folder


@pytest.fixture(scope="module")
def reader(desk):
    with reading(desk.root) as opened:
        yield opened


@pytest.mark.parametrize(
    ("words", "found"),
    [
        ("信用卡", [0]),
        ("届き atm", [1]),
        ("KÖLN straße", [2]),
        ("οδυσσεύς", [3]),
        ("CAFÉ", [4]),
        ("%", [4]),
        ("e_t", [4]),
        ('"two lines"', [5]),
        ('"lines two"', []),
        ("perplexed", [0]),
        ("perplexed LOGIN 信用", [0]),
        ("perplexed köln", []),
        ("\0?", []),
        ("'); --\\ [", []),
        ('"test ticket"', []),
    ],
)
def test_a_sample_is_found_by_its_words(reader, words, found):
    rows = samples.grid(reader, {"q": words})["rows"]
    assert [row["input"][-3:] for row in rows] == [TEXTS[n][-3:] for n in found]


def test_a_search_pages_through_each_sample_once_and_ends_with_train_rows(reader):
    pages = [samples.grid(reader, {"q": "ticket", "page": page})["rows"] for page in "123"]
    rows = [row for page in pages for row in page]
    assert [row["split"] for row in rows] == ["search"] * 53 + ["train"] * 6
    assert len({row["sample_id"] for row in rows}) == 59
    assert samples.grid(reader, {"q": rows[7]["sample_id"][:8]})["rows"][0]["input"] == rows[7]["input"]


def test_a_comparison_is_the_products_paired_test_with_flips_both_ways(reader):
    page = comparison.compare(reader, {"candidate": "new", "other": "old", "fixed": "2"})
    ids = [row["sample_id"] for row in reader.analysis.rows("from samples where split = 'search' order by 3")]
    terms = load_terms(reader.analysis, ["new", "old"], "search", "accuracy", ids)
    assert page["change"] == compare(terms["new"], terms["old"], ALPHA)
    assert page["scores"] == pytest.approx([79 / 120, 40 / 120])
    assert [(paging.total, len(rows)) for paging, rows in page["flips"]] == [(40, 15), (20, 20)]


def test_an_unfinished_candidate_is_compared_only_on_what_both_have(reader):
    page = comparison.compare(reader, {"candidate": "begun", "other": "old"})
    assert (page["shared"], page["n"], page["scores"], page["change"].gain) == (3, 60, [0, 1], -1)


def test_a_sealed_sample_reads_as_one_that_does_not_exist(history, site):
    [(sealed,)] = history.sql("select min(sample_id) from samples where split = 'test'")
    assert [status for status, _ in {get(f"{site}/sample?id={each}") for each in (sealed, "none")}] == [404]
    assert "No sample has all" in get(f"{site}/grid?q={sealed}")[1]
    assert "finished no sample in common" in get(f"{site}/compare?candidate=refused&other=ask")[1]
    assert "For careful: +" in get(f"{site}/compare?candidate=ask&other=careful")[1]


@given(st.lists(st.integers()), st.integers(1, 5))
def test_the_pages_of_a_list_hold_each_item_once(items, size):
    last = Paging({}, size=size).of(len(items)).last
    pages = [Paging({"of": str(number)}, "of", size).cut(items) for number in range(1, last + 1)]
    assert [item for page in pages for item in page] == items


@given(*[st.lists(st.text("ab \n語", max_size=20), max_size=4)] * 2)
def test_marking_keeps_the_text_and_marks_nothing_of_an_equal_one(texts, others):
    assert ["".join(piece.text for piece in each) for each in differences(texts, others)] == texts
    assert not any(piece.is_marked for each in differences(texts, texts) for piece in each)


def test_only_the_words_that_differ_are_marked():
    def marks(text, other):
        return [
            piece.text for part in marked(text, other) for each in part for piece in each if piece.is_marked
        ]

    assert marks("Same.\nBe very brief about it.", "Same.\nBe kind about it.") == ["very brief"]
    assert marks("请把这句话翻译成法语", "请把这句话翻译成德语") == ["法"]
    assert marks('[{"role": "user", "content": "Hello"}]', "Hello") == ["user"]
    shown = excerpt("word " * 500 + "NEEDLE" + " word" * 500, ["needle"])
    assert [piece.text for piece in shown if piece.is_marked] == ["NEEDLE"]


def test_an_extra_step_does_not_shift_the_others():
    def trace(*commands):
        return [
            {"kind": "shell", "input": each, "thinking": None, "output": "", "detail": None}
            for each in commands
        ]

    pairs = align(trace("pwd", "ls", "cat a", "make"), trace("ls", "cat b", "make"))
    assert [(bool(pair.other), pair.is_same) for pair in pairs] == [
        *((False, False), (True, True), (True, False), (True, True))
    ]


def test_long_traces_that_share_no_step_are_still_paired_by_kind():
    def trace(name, count):
        blank = {"thinking": None, "output": None}
        return [{**blank, "kind": ("model", "shell")[n % 2], "input": f"{name} {n}"} for n in range(count)]

    pairs = align(trace("a", 700), trace("b", 701)[1:])
    assert sum(bool(pair.own and pair.other) for pair in pairs) > 690


async def test_a_wrong_address_gives_a_page_and_a_wrong_api_path_json(folder, monkeypatch):
    monkeypatch.delenv("META_HARNESS_TOKEN", raising=False)
    workspace, browser = Workspace(folder.root), {"Accept": "text/html"}
    token = password(workspace.layout)
    bearer = {"Authorization": f"Bearer {token}"}
    async with server.serving(workspace) as url, aiohttp.ClientSession(url) as client:
        for method, path, headers, status, kind, words in [
            ("GET", f"/candidat?name=a&token={token}", {}, 404, "html", 'href="./candidate?name=a"'),
            ("GET", "/a/%3Cb%3E/c", bearer, 404, "html", 'href="../.././grid"'),
            ("GET", "/grid?show=unsolved&page=9", bearer, 404, "html", 'href="./grid?show=unsolved"'),
            ("GET", "/sql", browser, 401, "html", "meta-harness token"),
            ("GET", "/sql", {}, 401, "json", "meta-harness token"),
            ("GET", "/api/nothing", bearer | browser, 404, "json", "error"),
            ("GET", "/predict", bearer | browser, 405, "json", "error"),
            ("POST", "/predic", bearer, 404, "json", "error"),
        ]:
            reply = await client.request(method, path, headers=headers)
            text = await reply.text()
            assert (reply.status, reply.content_type.split("/")[1], words in text) == (status, kind, True), (
                path
            )
            assert token not in text and "<b>/" not in text
            assert ("WWW-Authenticate" in reply.headers) == (status == 401)


def test_an_analyst_clicks_through_on_a_phone_and_back_keeps_the_place(browse, desk):
    def fits(*places):
        text = page.text_content("main")
        assert [place for place in places if markup(place) not in text] == []
        assert page.locator(".injected, main script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

    complaints = []
    with serving(desk.root) as site, browse(width=390, height=700) as page:
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: complaints.append(what))
        page.goto(f"{site}/grid")
        page.fill("[name=q]", "ONERROR")
        page.press("[name=q]", "Enter")
        page.wait_for_selector(".found mark:text('onerror')")
        fits("input")
        page.click(".found a")
        page.wait_for_selector("#tried .by")
        assert page.locator("#tried .by p").count() == 4
        page.locator("#tried .by p a").nth(1).click()
        page.select_option("[name=other]", "old")
        page.click("button")
        page.wait_for_selector(".outcome.other")
        fits("input", "reply")
        assert page.locator(".step > summary .tag").all_inner_texts() == [
            *("only in new, repeat 1", "same in both", "differs")
        ]
        assert page.locator(".sides mark:visible").all_inner_texts() == ["new", "old"]
        page.click(".other .repeats a:text('0')")
        page.wait_for_selector(".sides b:text('old, repeat 0')")

        page.click("text=Compare on all samples")
        page.click("#fixed summary")
        page.click("#fixed a[rel=next]")
        page.wait_for_selector("#fixed .pager :text('26–40 of 40')")
        page.click("#broke summary")
        fits("input")
        link = page.locator("#broke td a").last
        link.scroll_into_view_if_needed()
        height = page.evaluate("scrollY")
        link.click()
        page.wait_for_selector(".outcome")
        page.go_back()
        assert height > 1000 and page.evaluate("scrollY") == height
        assert page.locator(".flips details[open]").count() == 2
        assert re.search(r"fixed=2#open=broke$", page.url)
    assert complaints == []
