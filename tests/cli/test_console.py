"""The terminal's progress bars and tables."""

import random
import sys
from itertools import count

from rich.cells import cell_len

from meta_harness.cli.console import TerminalObserver, print_table
from meta_harness.workspace import Workspace


def test_a_bar_goes_on_after_one_within_it_ends(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    observer = TerminalObserver()
    observer.begin("outer", 0, 12)
    observer.begin("inner", 0, 1)
    observer.end()
    observer.advance()
    observer.begin("inner", 0, 1)  # Draws all bars again.
    observer.end()
    observer.end()
    shown = capsys.readouterr().err
    assert "1/12" in shown
    assert shown.rfind("\x1b[?25h") > shown.rfind("\x1b[?25l"), "The cursor stays hidden."


def test_an_evaluation_counts_its_samples_though_the_sandbox_is_prepared_within_it(folder, capsys):
    Workspace(folder.root, TerminalObserver(count(step=60).__next__)).evaluate("ask.py")
    lines = [line for line in capsys.readouterr().err.splitlines() if " of " in line]
    assert lines[-12:] == [f"ask: {n} of 12" for n in range(1, 13)]


def test_a_log_gets_a_line_of_progress_a_minute(capsys):
    now = 0
    observer = TerminalObserver(lambda: now)
    observer.begin("draft", 2, 40)
    for _ in range(7):
        now += 20
        observer.advance()
    assert capsys.readouterr().err.splitlines() == ["draft: 5 of 40", "draft: 8 of 40"]


def test_a_table_fits_the_screen_and_loses_no_character(capsys):
    draw = random.Random(0)
    for _ in range(40):
        columns = draw.randint(1, 30)
        rows = [
            ["".join(draw.choices("ab  \n\t[文", k=draw.choice([0, 3, 90]))) for _ in range(columns)]
            for _ in range(3)
        ]
        print_table(rows[0], rows[1:])
        shown = capsys.readouterr().out
        assert len(widths := set(map(cell_len, shown.splitlines()))) == 1 and max(widths) <= 200
        assert all(shown.count(each) == "".join(map("".join, rows)).count(each) for each in "ab[文")
    print_table(["name", "two\nlines"], [["文", 0.5], [None, "\x1b"]])
    assert capsys.readouterr().out.splitlines() == [
        "       two  ",
        "name   lines",
        "────────────",
        "文     0.5  ",
        "       \\x1b ",
    ]


def test_a_long_text_is_cut_only_in_a_column_too_narrow_to_read(capsys):
    for columns, is_cut in ((2, False), (25, True)):
        print_table(["a"] * columns, [["x" * 500] * columns], cut=True)
        shown = capsys.readouterr()
        assert (shown.out.count("x") < 500 * columns) == ("…" in shown.out) == bool(shown.err) == is_cut
