import hashlib
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meta_harness.core.config.search import LimitsConfig
from meta_harness.errors import MetaHarnessError, RequestError
from meta_harness.proposer import syntax
from meta_harness.proposer.checks import forms
from meta_harness.proposer.checks.drafts import read_drafts, safe_name
from meta_harness.proposer.checks.leakage import Leakage
from meta_harness.proposer.checks.source import source_problems
from meta_harness.proposer.diff import edit_size, source_diff
from meta_harness.records import Sample, Tree, digest
from tests.support.proposals import write_proposal

PARENT = '''
from meta_harness.harness import BaseHarness
LIMIT = 3
class Harness(BaseHarness):
    """Asks."""
    def _cut(self, text):
        return text[:LIMIT]
    def solve(self, query):
        reply = self.model(self._cut(query))
        return {"label": reply}
'''
LONG = "I ordered a new card three weeks ago and it has still not turned up at my flat in Leeds"
SEARCH = [
    (LONG, "card_arrival"),
    ("Why was I charged twice for one coffee?", "double_charge"),
    ("我的银行卡三个星期了还没有收到", "card_arrival"),
    ("cancel my card", "cancel"),
    ("pin blocked", "pin"),
    ("wrong rate", "rate"),
    ("no cash", "atm"),
    ("card arrival", "card_arrival"),
    ("This very sentence is in the train split as well", "pin"),
]


def samples(split, table):
    return [Sample(digest(text, length=12), "main", split, text, label, (label,)) for text, label in table]


def problems(source, parent="parent", search=SEARCH, base=PARENT, **limits):
    leakage = Leakage(
        samples("search", search), samples("train", SEARCH[-1:]), {label for _, label in SEARCH}
    )
    source, base = (Tree.of(each) if isinstance(each, str) else each for each in (source, base))
    shown = {"parent": base, "other": Tree.of(base.source.replace("3", "4"))}
    found = source_problems(
        source, parent, shown=shown, unshown={}, limits=LimitsConfig(**limits), leakage=leakage
    )
    return " ".join(found)


@pytest.mark.parametrize(
    "source",
    [
        PARENT,
        PARENT + "# better\n\n\n",
        PARENT.replace("Asks.", "Asks well.").replace('"label"', "'label'"),
        PARENT.replace("reply", "answer").replace("_cut", "_trim").replace("LIMIT", "MOST"),
        PARENT.replace("text", "query"),
    ],
)
def test_comments_layout_and_names_are_no_change(source):
    assert "No change in logic" in problems(source)
    assert "duplicate of parent" in problems(source, "other")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (PARENT, PARENT.replace("3", "5")),
        (PARENT, PARENT.replace('{"label": reply}', '{"label": query}')),
        (PARENT, PARENT.replace("_cut", "build_context")),
        ("class Harness:\n    online = True", "class Harness:\n    offline = True"),
        ("class Harness(C):\n    def helper(self): 1", "class Harness(C):\n    def handle_data(self): 1"),
        ("def f(x): return min(x)", "def f(x): return max(x)"),
        ("def f(a, b): return a - b\nf(a=1, b=2)", "def f(b, a): return b - a\nf(a=1, b=2)"),
        ('"""One."""\nP = __doc__', '"""Two."""\nP = __doc__'),
    ],
)
def test_a_real_change_is_not_taken_for_a_renaming(before, after):
    assert syntax.canonical(before) != syntax.canonical(after)


@pytest.mark.parametrize(
    "extra",
    [
        f"A = {LONG!r}",
        f"A = {LONG.upper()[10:80]!r}",
        f"A = 1  # {LONG}",
        "A = ('why was i charged ' + 'twice for one coffee')",
        f"A = {SEARCH[2][0]!a}",
        "A = {'cancel my card': 'cancel'}",
        "A = ['pin blocked', 'wrong rate', 'no cash']",
        f"A = '{digest(LONG, length=12)}'",
        f"A = '{hashlib.md5(LONG.encode()).hexdigest()[:10]}'",
    ],
)
def test_search_samples_in_the_source_are_found_and_not_quoted(extra):
    found = problems(PARENT + extra)
    assert "search sample" in found
    assert not any(text in found for text, _ in SEARCH)
    assert problems(f"{PARENT}{extra}\nB = 2", base=PARENT + extra) == "" or "\\u" in extra


@pytest.mark.parametrize(
    "extra",
    [
        f"A = {[label for _, label in SEARCH]!r}",
        f"A = {SEARCH[-1]!r}",
        "A = ['cancel my card', 'new card', 'charged twice', 'pin']",
        "A = 'If a card has still not turned up, answer card_arrival.'",
    ],
)
def test_labels_train_rows_and_keywords_are_allowed(extra):
    assert problems(PARENT + extra) == ""


def test_tables_of_prefixes_or_answers_are_found():
    sums = [(f"Problem {n} asks for a sum of many numbers", str(1237 + 11 * n)) for n in range(40)]
    assert "the input of" in problems(PARENT + f"A = {[text[:18] for text, _ in sums]}", search=sums)
    assert "the answers of" in problems(PARENT + "A = [1237, 1248, 1259]", search=sums)
    labelled = [(text, "pin" if n % 3 else "rate") for n, (text, _) in enumerate(sums)]
    assert "the answers of" in problems(PARENT + f"A = {[label for _, label in labelled]}", search=labelled)


@pytest.mark.parametrize(
    "line",
    [
        "import os.path",
        "from os import path",
        "__import__('os.path')",
        "import importlib; importlib.import_module(name='os.path')",
        "from importlib import import_module as load; load('os.path')",
    ],
)
def test_banned_imports(line):
    assert "bans" in problems(PARENT + line, banned_imports=["os"])
    assert "bans" in problems(PARENT + line, banned_imports=["os.path"])
    assert problems(PARENT + line, banned_imports=["o", "path"]) == ""


def test_the_python_version_bounds_syntax_and_modules():
    matching = PARENT + "match LIMIT:\n    case 1: print(1)"
    assert problems(matching) == ""
    assert "not valid Python 3.9" in problems(matching, python="3.9")
    assert "Python 3.10 lacks" in problems(PARENT + "import tomllib", python="3.10")


def test_a_far_too_large_edit_is_refused_even_with_no_parent():
    def grown(lines):
        return PARENT + "".join(f"print({n})\n# why\n" for n in range(lines))

    assert problems(grown(20), max_edit_lines=10) == problems(grown(20), None, max_edit_lines=10) == ""
    assert "21 lines of logic against parent" in problems(grown(21), max_edit_lines=10)
    assert "too large" in problems(grown(21), None, max_edit_lines=10)
    assert problems(grown(500)) == ""


HOSTILE = {
    "parentheses": "(" * 40_000,
    "signs": "-" * 90_000 + "1",
    "chain": "1" + "+1" * 45_000,
    "attributes": "a" + ".a" * 45_000,
    "lambdas": "lambda:" * 10_000 + "1",
    "digits": "x = 0x" + "f" * 90_000,
    "statements": "a;" * 40_000,
    "null": "a\0",
    "size": "#" * 200_000,
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_source_is_a_problem_and_not_a_crash(name):
    assert problems(HOSTILE[name]).startswith("harness.py: ")
    assert "Compared as text" in source_diff(PARENT, HOSTILE[name])


def test_checking_runs_nothing(tmp_path):
    assert problems(PARENT + f"open({str(tmp_path / 'ran')!r}, 'w')") == ""
    assert os.listdir(tmp_path) == []


def test_the_source_diff_separates_logic_from_formatting():
    restyled = PARENT.replace('"label"', "'label'") + "# note\n"
    assert "Only comments" in source_diff(PARENT, restyled)
    assert "but for names" in source_diff(PARENT, PARENT.replace("reply", "answer"))
    report = source_diff(PARENT, restyled.replace("3", "4"))
    assert "Logic: 1 line changed" in report and "+LIMIT = 4" in report and "note" not in report


@given(st.lists(st.sampled_from("abc")), st.lists(st.sampled_from("abc")))
def test_edit_size_is_bounded_by_the_lengths(before, after):
    assert abs(len(before) - len(after)) <= edit_size(before, after) <= len(before) + len(after)
    assert (edit_size(before, after) == 0) == (before == after)


@given(st.text(alphabet="a-._/ lock~é", max_size=70) | st.sampled_from(["a.lock", "a..b", "..", "a."]))
def test_any_name_becomes_a_valid_git_branch(name):
    from dulwich.refs import check_ref_format

    assert check_ref_format(f"refs/heads/{safe_name(name)}".encode())
    assert "/" not in safe_name(name) and safe_name(safe_name(name)) == safe_name(name)


def test_drafts_are_read_through_no_link_or_pipe(tmp_path):
    view, secret = tmp_path / "view", tmp_path / "secret"
    secret.write_text("secret = 1")
    for name, plant in {"soft": os.symlink, "hard": os.link, "pipe": lambda _, path: os.mkfifo(path)}.items():
        path = write_proposal(view, name, "") / "harness.py"
        path.unlink()
        plant(secret, path)
    (view / "proposals/folder").symlink_to(write_proposal(tmp_path, "outside", "secret = 1"))
    (view / "proposals/loose.py").write_text("x = 1")
    (view / "proposals/README.md").write_text("not a draft")
    (write_proposal(view, "cut", "x = 1") / "proposal.json").write_text('{"parent": "a')
    (write_proposal(view, "nested", "x = 1") / "proposal.json").write_text("[" * 50_000)
    (write_proposal(view, "binary", "") / "harness.py").write_bytes(b"\xff\xfe")
    write_proposal(view, "huge", "#" * 200_000)
    drafts = read_drafts(view)
    assert len(drafts) == 9
    assert all(draft.problem and "secret" not in draft.source for draft in drafts)


def test_a_parser_that_cannot_start_rejects_no_proposal(monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    with pytest.raises(MetaHarnessError, match="could not be checked") as raised:
        syntax.parse("never_parsed_before = 1")
    assert not isinstance(raised.value, RequestError)


def test_an_earlier_file_is_parsed_once_unless_the_code_that_parsed_it_changes(tmp_path, monkeypatch):
    index, parsed, form = tmp_path / "forms.json", [], forms._form
    monkeypatch.setattr(forms, "_form", lambda tree, *rest: parsed.append(tree.source) or form(tree, *rest))
    one, alike, other = map(Tree.of, ("x = 1\n", "x = 1  # one\n", "x = 2\n"))

    def compare():
        known = forms.Forms(index)
        found = [known.same(one, each, "harness.py", is_app=False) for each in (alike, other)]
        known.save()
        return found, len(parsed)

    assert compare() == compare() == ([True, False], 3)
    monkeypatch.setattr(forms, "_code", lambda: "another release")
    assert compare() == ([True, False], 6)
