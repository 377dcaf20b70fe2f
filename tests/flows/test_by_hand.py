import socket

from click.testing import CliRunner

from meta_harness.cli import cli
from meta_harness.flows import events
from meta_harness.release import live
from meta_harness.workspace import Workspace
from tests.support.prefect import eventually
from tests.support.releases import promote


def test_switches_by_hand_are_events_and_a_server_that_is_down_stops_none(pair, prefect_env, prefect_api):
    promote(pair, "guess")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        down = {"PREFECT_API_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}/api"}
        assert "Prefect was not told" in pair.cli("promote", "recall", "--force", env=down).stderr
    assert live(Workspace(pair.root)).candidate == "recall"
    assert not pair.cli("rollback", env=prefect_env).stderr
    found = eventually(lambda: prefect_api.events("rollback"), 30)
    assert found == [{"candidate": "guess", "previous": "recall"}]


def test_a_promotions_event_says_that_it_was_forced(pair, monkeypatch):
    sent = []
    monkeypatch.setattr(events, "announce_from_command", lambda name, _, **payload: sent.append(payload))
    for arguments in ["guess"], ["recall", "--force"]:
        assert CliRunner().invoke(cli, ["-C", str(pair.root), "promote", *arguments]).exit_code == 0
    assert [(event["candidate"], event["forced"]) for event in sent] == [("guess", False), ("recall", True)]
