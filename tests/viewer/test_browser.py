from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from click.testing import CliRunner

from meta_harness.cli import cli
from meta_harness.store.ledger import Charge, Ledger
from meta_harness.workspace import Workspace
from tests.support.viewer import markup, serving

CUT = """cells => cells
    .filter(cell => cell.getBoundingClientRect().right > cell.closest(".card").getBoundingClientRect().right)
    .map(cell => cell.textContent)"""


@contextmanager
def watched(page, origin):
    """Fails if a page complains, opens a dialog, or asks for anything from elsewhere."""
    events = []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: events.append(what))
    page.on("request", lambda request: request.url.startswith(origin) or events.append(request.url))
    yield
    assert events == []


def shows(page, *places):
    """The page holds the markup of these places as text, none as elements, and fits a phone."""
    page.wait_for_load_state()  # A click returns while the next page is still being parsed.
    text = page.locator("article:visible").text_content()
    assert [place for place in places if markup(place) not in text] == []
    assert page.locator(".injected, main script").count() == 0
    size = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.eval_on_selector_all("article:visible .card table:not(.grid, .result) td:visible", CUT) == []
    page.set_viewport_size(size)


def walk(page):
    """From the overview to each kind of page, by clicking."""
    assert page.locator("#leaderboard .name").all_inner_texts() == ["careful", "ask"]
    assert page.locator("#unranked:visible .name").all_inner_texts() == ["partial", "refused"]
    assert "%" not in page.inner_text("#unranked")
    assert page.inner_text("#verdicts .tag") == "better"
    assert page.inner_text("#release .name") == "careful"
    assert page.locator(".chart circle").count() == 4
    shows(page, "reason")
    page.click("a:visible:text('Iteration 1')")
    shows(page, "thought", "call", "result", "hypothesis")
    assert (
        "$0.00" not in page.locator(".card:visible", has_text="Spend").locator("header").inner_text().split()
    )
    page.click(".top >> text=Lineage")
    shows(page, "hypothesis")
    page.click(".tree >> text=careful")
    shows(page, "hypothesis", "source", "input", "label", "reply")
    assert "def build_context" in "".join(page.locator(".added:visible").all_inner_texts())
    assert page.locator(".flips summary:visible").all_inner_texts() == ["Fixed 8", "Broke 1"]
    page.click(".failures summary:visible")
    page.click(".failures a:visible")
    shows(page, "input", "error", "document")
    assert page.locator(".outcome .tag:visible").all_inner_texts() == ["error", "wrong", "right"]
    page.click(".top >> text=Samples")
    shows(page, "input", "label")
    assert [page.locator(f".grid .{kind}").count() for kind in ("right", "wrong", "fault")] == [17, 8, 1]
    page.locator(".grid tr:has(.wrong) .right").first.click()
    shows(page, "input", "reply")
    assert page.locator("mark:visible", has_text="Carefully").count() > 0


def test_the_served_pages_and_the_report_keep_markup_as_text(browse, history, site, tmp_path):
    report = tmp_path / "report.html"
    result = CliRunner().invoke(cli, ["-C", str(history.root), "report", str(report)], catch_exceptions=False)
    assert result.exit_code == 0
    assert "test ticket" not in report.read_text("utf-8")
    with browse() as page, watched(page, (site, report.as_uri())):
        page.set_default_timeout(20_000)
        for start in (site, report.as_uri()):
            page.goto(start)
            walk(page)
        dangling = (
            "links => links.filter(a => !document.getElementById(a.getAttribute('href').slice(1))).length"
        )
        assert page.eval_on_selector_all("a[href]", dangling) == 0
        assert page.locator("script, form, a:not([href]), .pager .off").count() == 0

        backgrounds = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2


def test_an_open_overview_follows_a_running_search(browse, folder):
    layout = Workspace(folder.root).layout
    layout.ensure()
    with serving(folder.root) as site, browse() as page, Ledger(layout.ledger) as ledger:
        page.clock.install()
        page.goto(site)
        assert "No candidate has a full score" in page.inner_text("main")
        # Money that only the ledger knows of; a server that starts later is not the latest run.
        ledger.resume("search")
        ledger.record(Charge(0, "search", 1, "model", "ask", "search", "scripted", 1000, 200, 2.5))
        ledger.resume("serve")
        page.clock.fast_forward(2000)
        page.wait_for_selector("#cost:has-text('$2.50 of $10.00'):has-text('$2.50 and 1,200 tokens')")
        with ThreadPoolExecutor() as thread:
            thread.submit(folder.evaluate, "ask").result()
        page.clock.fast_forward(11_000)
        page.wait_for_selector("#leaderboard:has-text('100.0%')")
