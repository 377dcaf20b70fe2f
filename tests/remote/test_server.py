"""Real workspaces on a real S3 server."""

import os
import signal
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from meta_harness import Workspace, remote
from meta_harness.cli import cli
from meta_harness.domains.terminal.load import folder_digest
from meta_harness.errors import InputError
from meta_harness.store.history import read_branches
from meta_harness.store.layout import BusyError, Layout, writer_lock
from meta_harness.store.ledger import Charge, Ledger, User
from meta_harness.store.login import password
from meta_harness.store.releases import live_release
from meta_harness.store.remote.bucket import RemoteDeniedError, RemoteUnavailableError, S3Bucket
from meta_harness.store.remote.manifest import get_object
from meta_harness.store.tables import Store
from tests.support.apps import AppFolder
from tests.support.releases import GUESS, RECALL
from tests.support.terminal import Yard
from tests.support.workspaces import ANY_LATENCY, harness

# Runs a command, and dies by SIGKILL when a function is called for the so-manyth time.
KILLED = """
import os, pkgutil, signal, sys
from meta_harness import remote
command, root, url, owner, name, calls = sys.argv[1:]
owner = pkgutil.resolve_name(f"meta_harness.store.{owner}")
function, left = getattr(owner, name), iter(range(int(calls) - 1))
def dying(*arguments, **options):
    if next(left, None) is None:
        os.kill(os.getpid(), signal.SIGKILL)
    return function(*arguments, **options)
setattr(owner, name, dying)
getattr(remote, command)(root, url)
"""


def standing(root):
    return [row | ANY_LATENCY for row in Workspace(root).status()["candidates"]]


def column(root, query):
    return Workspace(root).sql(query).to_series().to_list()


def stored_bytes(url):
    bucket = S3Bucket(url)
    return b"".join(get_object(bucket, name) for name in bucket.list("objects"))


def run(root, *arguments):
    return CliRunner().invoke(cli, ["-C", str(root), *arguments])


def test_a_copy_resumes_and_what_both_did_is_merged(folder, model, remote_url, tmp_path):
    folder.configure(store={"remote": remote_url}, search={"seeds": ["ask.py", "guess.py"]})
    folder.write("guess", GUESS)
    (folder.root / ".env").write_text("KEY=stays-behind")
    first = Workspace(folder.root)
    first.search(0)
    first.promote("guess")
    secret = password(first.layout)
    assert first.push().files > 10
    assert not any(text in stored_bytes(remote_url) for text in (b"stays-behind", secret.encode()))

    other = tmp_path / "elsewhere" / "copy"
    assert run(other, "pull", remote_url).output.startswith("Pulled ")
    for path in other.rglob("*"):
        os.utime(path, (1, 1))
    assert standing(other) == standing(folder.root)
    second, calls = Workspace(other), len(model.requests)
    (other / "again.py").write_text((other / "ask.py").read_text() + "# The same calls.\n")
    assert second.evaluate("again.py").score == 1
    assert len(model.requests) == calls

    # Each makes iteration 1 and look 1, and promotes.
    folder.write("recall", RECALL)
    first.evaluate("recall.py")
    for workspace, name in ((first, "recall"), (second, "again")):
        workspace.search(more=1)
        assert workspace.test(name)["verdict"][-1] == "better"
        workspace.promote(name)
    lenient = column(other, "select alpha from verdicts")
    paid = sum(len(column(root, "from charges")) for root in (folder.root, other)) - calls
    first.push()
    notes = " ".join(second.push().notes)
    assert "is now iteration 2" in notes
    assert "meta-harness test again --against guess" in notes
    assert "had made `again` live" in notes
    assert first.pull().notes == ()

    assert standing(other) == standing(folder.root)
    with first.analysis() as analysis:

        def values(query):
            return [row[0] for row in analysis.connection.execute(query).fetchall()]

        assert values("select iteration from iterations") == values("select look from looks") == [1, 2]
        assert values("select candidate from verdicts") == ["recall"]
        assert values("select candidate from releases") == ["guess", "recall"]
        assert len(values("from charges")) == paid == len(model.requests)
        assert set(values("select count(*) from trials group by candidate, split, sample_id")) == {1}
        heads = {branch[-1].commit for branch in read_branches(first.layout.history, live=False)}
        assert heads == set(values('select "commit" from versions'))
    assert live_release(second.layout).candidate == "recall"
    second.test("again", against="guess")
    assert column(other, "select alpha from verdicts where candidate = 'again'") < lenient
    assert len(model.requests) == paid
    second.promote("again", force=True)
    assert column(other, "select candidate from releases") == ["guess", "recall", "again"]


def test_edits_of_files_are_merged_or_kept_apart(folder, remote_url, tmp_path):
    folder.configure(budget={"usd": 1})
    remote.push(folder.root, remote_url)
    remote.pull(other := tmp_path / "other", remote_url)

    def edit(path, old, new):
        path.write_text(path.read_text().replace(old, new))

    edit(folder.root / "meta-harness.toml", "usd = 1", "usd = 2")
    edit(other / "meta-harness.toml", "concurrency = 4", "concurrency = 3")
    for root, word in ((folder.root, "theirs"), (other, "mine")):
        (root / "ask.py").write_text(harness(f"name = '{word}'"))
    edit(folder.root / "train.csv", "ticket 1", "question 1")
    remote.push(folder.root)
    failed = run(other, "push")
    assert "differ here and on the remote: ask.py." in str(failed.exception)
    assert "mine" in (other / "ask.py").read_text()
    copy = other / "store/conflicts/ask.py"
    assert "theirs" in copy.read_text()
    assert "question 1" in (other / "train.csv").read_text()
    remote.pull(folder.root)
    assert "theirs" in (folder.root / "ask.py").read_text()
    config = Workspace(folder.root).config
    assert (config.budget.usd, config.model.concurrency) == (2, 3)

    # One file is deleted, and another is only no longer named.
    copy.unlink()
    (other / "train.csv").rename(other / "learn.csv")
    edit(other / "meta-harness.toml", "train.csv", "learn.csv")
    edit(other / "meta-harness.toml", 'test = "test.csv"', "")
    assert remote.push(other).conflicts == remote.pull(folder.root).conflicts == ()
    assert "mine" in (folder.root / "ask.py").read_text()
    assert sorted(path.name for path in folder.root.glob("*.csv")) == ["learn.csv", "search.csv", "test.csv"]
    assert b"test ticket" not in stored_bytes(remote_url)


def test_a_terminal_task_keeps_its_empty_folders(tmp_path, model, remote_url):
    yard = Yard(tmp_path / "yard", model.url, "base")
    yard.task("one")
    task, copy = yard.root / "search/one", tmp_path / "copy/search/one"
    for change in ((task / "data").mkdir, (task / "data/raw").mkdir, (task / "data/raw").rmdir):
        change()
        remote.push(yard.root, remote_url), remote.pull(tmp_path / "copy", remote_url)
        assert folder_digest(copy) == folder_digest(task)


def test_prune_deletes_no_record_while_the_copy_may_be_stale(folder, remote_url, tmp_path, monkeypatch):
    remote.push(folder.root, remote_url)
    remote.pull(other := tmp_path / "other", remote_url)
    for root, name in ((folder.root, "main"), (other, "other")):
        with Ledger(Layout(root).ledger) as ledger:
            ledger.lookup(key := b"the same reply", User(name, "setup", "test" if root == other else "draft"))
            ledger.record(Charge(0, name, 0, "model", name, None, "m", 1, 1, 1.0), (key, {"text": "paid"}))
    remote.push(other)
    assert "cached replies" in str(Workspace(folder.root).prune(keep_days=0, dry_run=True))
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        said = run(folder.root, "prune", "--keep-days", "0").output
    assert "other copies may need them" in said and "cached replies" not in said
    assert "cached replies" not in str(Workspace(folder.root).prune(keep_days=0))


def test_an_app_and_data_outside_travel_without_their_secrets(tmp_path, model, remote_url):
    folder = AppFolder(tmp_path, model.url)
    (folder.root / "search.csv").rename(data := tmp_path / "search.csv")
    folder.configure(task={"search": str(data)}, app={"env": {"DATABASE": "postgres://me:hunter22@db/x"}})
    private = ".env .env.local .aws/credentials .npmrc .netrc .pypirc .pip/pip.conf web/.config/gh/hosts.yml"
    folder.edit(dict.fromkeys(private.split(), "hunter22"))
    with pytest.raises(InputError, match=r"`app\.env\.DATABASE` .* holds a key") as refused:
        remote.push(folder.root, remote_url)
    assert "hunter22" not in str(refused.value)
    folder.configure(app={"env": {"MAX_TOKENS": "1024"}})
    Workspace(folder.root).evaluate("baseline")
    remote.push(folder.root, remote_url)
    assert b"hunter22" not in stored_bytes(remote_url)

    remote.pull(other := tmp_path / "far" / "copy", remote_url)
    assert os.listdir(other.parent) == ["copy"]
    calls, before = len(model.requests), standing(folder.root)
    data.rename(away := tmp_path / "away.csv")
    Workspace(other).evaluate("baseline")
    assert (standing(other), len(model.requests)) == (before, calls)

    away.rename(data)
    (other / "store/outside/up1/bot/prompts/triage.txt").write_text("Changed.")
    remote.push(other)
    assert remote.pull(folder.root).conflicts == ("outside/up1/bot/prompts/triage.txt",)
    assert "Changed" not in (folder.app / "prompts/triage.txt").read_text()


def test_a_killed_push_or_pull_leaves_both_sides_readable(folder, remote_url, tmp_path):
    def kill(command, root, *place):
        done = subprocess.run([sys.executable, "-c", KILLED, command, root, remote_url, *place])
        assert done.returncode == -signal.SIGKILL

    remote.push(folder.root, remote_url)
    folder.run_trials("ask")
    Workspace(folder.root).promote("ask")
    kill("push", folder.root, "remote.transfer", "put_object", "3")
    remote.pull(other := tmp_path / "other", remote_url)
    assert standing(other) == []

    remote.push(folder.root)
    kill("pull", other, "generations:Generations", "switch", "1")
    assert standing(other) == []
    kill("pull", other, "remote.state", "install", "2")
    with writer_lock(Layout(other)):
        assert live_release(Layout(other)).candidate == "ask"
    assert standing(other) == standing(folder.root)
    assert remote.pull(other).files == 0


def test_beside_a_search_only_what_it_does_not_decide_by_is_taken(folder, remote_url, tmp_path, monkeypatch):
    monkeypatch.setattr("meta_harness.store.remote.sync.LOCK_WAIT_S", 0)
    remote.push(folder.root, remote_url)
    remote.pull(other := tmp_path / "other", remote_url)
    for table, row in (("requests", {"request_id": "r"}), ("iterations", {"iteration": 1})):
        Store(other / "store").append(table, [row])
        remote.push(other)
        with writer_lock(Layout(folder.root)):
            if table == "requests":
                assert remote.pull(folder.root).files == 1
            else:
                with pytest.raises(BusyError):
                    remote.push(folder.root)


def test_the_lease_is_held_while_its_command_runs(remote_url, tmp_path):
    with remote.lease(remote_url, holder="the nightly run"):
        assert "the nightly run has the lease" in str(
            run(tmp_path, "lease", "--url", remote_url, "true").exception
        )
    assert run(tmp_path, "lease", "--url", remote_url, "sh", "-c", "exit 3").exit_code == 3


def test_errors_name_their_cause(folder, remote_url, s3_server, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="No remote is known"):
        remote.push(folder.root)
    with pytest.raises(InputError, match="Nothing has been pushed"):
        remote.pull(tmp_path / "new", remote_url)
    assert not (tmp_path / "new").exists()
    with pytest.raises(InputError, match="no bucket `absent`"):
        remote.push(folder.root, "s3://absent/x")
    for url in ("s3://me:hunter22@bucket/x", "https://127.0.0.1/x", "s3://bucket/../x"):
        with pytest.raises(InputError, match="That is no remote") as refused:
            remote.push(folder.root, url)
        assert "hunter22" not in str(refused.value)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(RemoteDeniedError, match="refuses these credentials"):
        remote.push(folder.root, remote_url)

    # The keys in a profile.
    env, profile = s3_server.env, tmp_path / "config"
    lines = [f"{name.lower()} = {env[name]}" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    profile.write_text("\n".join(["[profile team]", *lines]))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(profile))
    monkeypatch.setenv("AWS_PROFILE", "team")
    assert remote.push(folder.root, remote_url).files

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        with pytest.raises(RemoteUnavailableError, match="Cannot reach"):
            remote.pull(folder.root)
