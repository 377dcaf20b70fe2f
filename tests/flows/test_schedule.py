"""Schedules, deployments and artifact text, as far as they need no server."""

import socket
from pathlib import Path
from pkgutil import resolve_name

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from meta_harness.core.config import load_config
from meta_harness.core.config.search import ScheduleConfig
from meta_harness.errors import InputError
from meta_harness.flows.markdown import fenced, table, text
from meta_harness.flows.up import UpProcesses, deployments, prefect_yaml, running_api
from meta_harness.store.layout import Layout
from tests.support.workspaces import oracle

MARKUP = st.lists(
    st.sampled_from([*"`*_[]()<>|#!\\&~-1. \n", "```", "~~~", "<b>", "&amp;", "http://a.b", "x"]), max_size=30
).map("".join)


def test_the_repositorys_prefect_yaml_is_the_printed_one():
    printed = prefect_yaml(ScheduleConfig(), "{{ $META_HARNESS_WORKSPACE }}")
    assert (Path(__file__).parents[2] / "prefect.yaml").read_text() == printed
    assert all(resolve_name(each.entrypoint).name == each.name for each in deployments(ScheduleConfig()))


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"search": "nightly"}, "five cron fields"),
        ({"regression": "61 * * * *"}, "five cron fields"),
        ({"timezone": "Mars/Olympus"}, "IANA"),
        ({"promote": True}, "needs `test = true`"),
    ],
)
def test_a_wrong_schedule_is_refused(folder, settings, advice):
    folder.configure(schedule=settings)
    with pytest.raises(InputError, match=advice):
        load_config(folder.root)


@pytest.mark.parametrize("option", ["--port", "--prefect-port"])
def test_a_busy_port_is_named(tmp_path, option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        service = UpProcesses(Layout(tmp_path), *((port, 0) if option == "--port" else (0, port)))
        with pytest.raises(InputError, match=f"Port {port} .* with {option}"), service:
            pass
    assert running_api(Layout(tmp_path)) is None


def test_a_finalist_is_new_once_and_only_if_it_leads(folder, model):
    model.reply = lambda prompt: oracle(prompt) if "Ticket:" in prompt else "billing"
    with folder.open() as run:
        for name in run.pending():
            run.evaluate(name)
        assert run.new_finalist() is None
    folder.evaluate("framed", 'def solve(self, query):\n    return {"label": self.model("Ticket: " + query)}')
    with folder.open() as run:
        assert run.new_finalist() == "framed"
        run.test(["framed"])[0]
        assert run.new_finalist() is None


@given(MARKUP)
def test_markup_stays_text(written):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    for page in f"### {text(written)}", f"a\n\n{text(written)}", table(["a"], [[written]]):
        last = [token for token in parser.parse(page) if token.type == "inline"][-1]
        assert {part.type for part in last.children} <= {"text"}
        if written.strip():
            assert "".join(p.content for p in last.children).replace("\u2060", "") == " ".join(
                written.split()
            )
    [block] = parser.parse(fenced(written, "diff"))
    assert block.content == written + "\n"
