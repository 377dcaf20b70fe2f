"""The terminal's progress bars."""

from meta_harness.cli.console import TerminalObserver


def test_a_bar_goes_on_after_one_within_it_ends(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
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
