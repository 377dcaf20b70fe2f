"""What the pages say once the data, the settings or a released file have changed."""

import re
from html import unescape

import pytest

from meta_harness.analysis.earlier import UNKNOWN, changes
from meta_harness.analysis.formatting import check_outcome
from meta_harness.records import Candidate, Tree
from meta_harness.workspace import Workspace
from tests.support.viewer import get, serving
from tests.support.workspaces import ASK, harness, rows, write_rows

LOGIN = "def solve(self, query):\n    return {'label': 'login'}"


def words(url):
    status, text = get(url)
    assert status == 200, text
    return " ".join(unescape(re.sub("<[^>]*>", " ", re.search("(?s)<main>.*</main>", text)[0])).split())


def test_a_list_tells_chats_apart_and_marks_what_it_cuts(history):
    chat = f"system: {'Be kind. ' * 50}\nuser: Hello\nassistant: Yes?\nuser: Where is it?"
    query = "select gist(?), gist('Dear user: hello'), shortened('1193.75', 5), shortened('12345', 5)"
    assert history.sql(query, chat) == [("… Where is it?", "Dear user: hello", "1193…", "12345")]


@pytest.mark.parametrize(
    ("gain", "dropped", "outcome"), [(0, False, "holds"), (-0.54, False, "lower"), (-0.54, True, "dropped")]
)
def test_a_fall_within_noise_is_not_said_to_hold(gain, dropped, outcome):
    assert check_outcome({"gain": gain, "dropped": dropped}) == outcome


def test_earlier_results_stay_readable_and_the_live_release_keeps_its_code(folder):
    workspace = Workspace(folder.root)
    folder.write("ask", LOGIN)
    with workspace.open() as search:
        search.evaluate_pending()
        search.test()
        search.results.register([(Candidate("child", Tree.of(harness(ASK)), "ask", "", "rules", 1), None)])
        search.evaluate("child")
    workspace.promote("ask")
    write_rows(folder.root / "train.csv", rows("train", 7))
    reason = "the train split went from 6 to 7 rows"
    with serving(folder.root) as site:
        overview = words(site)
        assert overview.startswith(f"Earlier results. Since then, {reason}.")
        assert "100.0% +66.7 vs best seed" in overview and "33.3% no challenger" in overview
        assert f"Nothing has a present score: {reason}" in words(f"{site}/sql")
        assert "None yet" in words(f"{site}/?results=now")
        assert workspace.status()["changes"] == [reason]

        folder.configure(model={"name": "newer"})
        folder.run_trials("ask", f"{LOGIN}  # edited")
        reason = f"[model] name changed from scripted to newer; {reason}"
        overview = words(site)
        assert overview.startswith("Overview Classification with newer") and reason in overview
        child = words(f"{site}/candidate?name=child")
        assert reason in child and "Accuracy on search 100.0% +66.7 vs parent" in child
        assert reason in words(f"{site}/trace?candidate=child")
        assert reason in words(f"{site}/compare?candidate=child&other=ask")
        assert get(f"{site}/api/trace?candidate=child")[0] == get(f"{site}/?results=none")[0] == 404

        assert 'href="./release"' in get(site)[1]
        live, named = words(f"{site}/release"), words(f"{site}/candidate?name=ask")
        assert "login" in live and "# edited" not in live
        assert "This code is not live" in named and "# edited" in named


@pytest.mark.parametrize(
    ("before", "now", "said"),
    [
        ({"rows search main": "2#a"}, {"rows search main": "2#b"}, ["rows of the search split changed"]),
        (
            {"corpus": "#a"},
            {"corpus": "#b", "rows ood:x b": "1#c"},
            ["the ood:x split of b went from 0 to 1 row"],
        ),
        ({"corpus": "#a"}, {"corpus": "#b"}, ["the corpus or its settings changed"]),
        ({"[model] base_url": "#a"}, {"[model] base_url": "#b"}, ["[model] base_url changed"]),
        ({}, {"[objective] minimize": "tokens"}, ["[objective] minimize was set"]),
        ({}, {}, [UNKNOWN]),
    ],
)
def test_a_change_is_named(before, now, said):
    assert changes(before, now) == said
