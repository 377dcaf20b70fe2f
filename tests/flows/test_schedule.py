"""Schedules, deployments and artifact text, as far as they need no server."""

import socket
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml
from aiohttp.test_utils import make_mocked_request
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from starlette.testclient import TestClient

from meta_harness.core.config import load_config
from meta_harness.core.config.search import ScheduleConfig, ServeConfig
from meta_harness.errors import InputError
from meta_harness.flows.markdown import fenced, link, outline, table, text
from meta_harness.flows.server import _guarded
from meta_harness.flows.up import UpProcesses, deployments, prefect_yaml, running_api
from meta_harness.serving.access import Access
from meta_harness.store.layout import Layout
from meta_harness.store.login import VIEWER_COOKIE, password, viewer_cookie
from meta_harness.viewer.location import listed_viewer, viewer_url
from meta_harness.workspace import Workspace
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


def test_a_deployment_says_what_a_night_does_and_each_field_has_help(folder):
    folder.configure(schedule={"more": 4, "test": True, "promote": True}, budget={"usd": 2.5, "time_s": 60})
    config = load_config(folder.root)
    entries = yaml.safe_load(prefect_yaml(config.schedule, "/w", config=config))["deployments"]
    [nightly] = [entry for entry in entries if entry["name"] == "nightly"]
    for fact in "**Iterations:** 4 more", "$2.50 and 60 seconds a run", "**Releases:** yes":
        assert fact in nightly["description"]
    assert nightly["tags"] == ["» 4 iterations", "» $2.50 a run", "» releases"]
    for entry in entries:
        assert entry["parameters"] == {"workspace": "/w"}
        fields = resolve_name(entry["entrypoint"]).parameters.properties
        assert all(field.get("description") for field in fields.values()), entry["name"]


def test_links_lead_to_a_running_viewer_or_the_one_in_the_settings(folder):
    workspace = Workspace(folder.root)
    workspace.layout.servers.mkdir(parents=True)
    (workspace.layout.servers / "killed.url").write_text("http://127.0.0.1:1")
    assert viewer_url(workspace) is None
    with listed_viewer(workspace.layout, "http://127.0.0.1:2"):
        assert viewer_url(workspace, "candidate", name="a>b") == "http://127.0.0.1:2/candidate?name=a%3Eb"
        folder.configure(serve={"url": "https://team.test/tickets/"})
        assert viewer_url(Workspace(folder.root), "grid") == "https://team.test/tickets/grid"
    for url in "https://team.test/?token=secret", "https://me:secret@team.test", "team.test":
        folder.configure(serve={"url": url})
        with pytest.raises(InputError, match="no login or query"):
            load_config(folder.root)


def test_the_link_to_prefect_logs_a_browser_in_to_the_viewer_too(folder, monkeypatch):
    layout = Layout(folder.root)
    secret = password(layout)
    monkeypatch.setenv(VIEWER_COOKIE, "=".join(viewer_cookie(secret)))
    guarded, access = (
        _guarded(None, ["testserver"], f"admin:{secret}"),
        Access(ServeConfig(), "127.0.0.1", layout),
    )
    for token, is_trusted in ("wrong", False), (secret, True):
        cookie = TestClient(guarded).get(f"/?token={token}").headers.get("set-cookie", "").partition(";")[0]
        assert access.is_trusted(make_mocked_request("GET", "/", {"Cookie": cookie})) == is_trusted
        assert secret not in cookie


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
    folder.run_trials(
        "framed", 'def solve(self, query):\n    return {"label": self.model("Ticket: " + query)}'
    )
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
    label = parser.parse(link(f"a{written}", "http://127.0.0.1:1/?a=%29"))[1]
    assert [part.type for part in label.children if part.type != "text"] == ["link_open", "link_close"]
    tokens = parser.parse(outline(written))
    assert {part.type for token in tokens for part in token.children or ()} <= {"text", "softbreak"}
    assert {token.tag for token in tokens} <= {"", "p", "h3", "h4", "ul", "li"}
    [block] = parser.parse(fenced(written, "diff"))
    assert block.content == written + "\n"
