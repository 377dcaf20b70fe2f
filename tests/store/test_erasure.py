"""One person's traces are planted everywhere, erased, and looked for in every byte."""

import json
import random
import shutil
import sqlite3
from asyncio import run, to_thread
from contextlib import closing
from unittest.mock import Mock

import pyarrow as pa
import pytest

from meta_harness import erasure, remote
from meta_harness.erasure import history, plan
from meta_harness.erasure.mentions import ERASED, Mentions, pieces
from meta_harness.errors import InputError
from meta_harness.flows import markdown
from meta_harness.proposer.transcript import tool_step
from meta_harness.serving.labels import Label, add_labels
from meta_harness.store.compaction import compact_tables
from meta_harness.store.releases import LiveState
from meta_harness.store.remote.bucket import RemoteUnavailableError
from meta_harness.store.repair import repair
from meta_harness.store.tables import Store
from meta_harness.workspace import Workspace
from tests.remote.copies import MemoryBucket
from tests.support.erasure import holders, unpacked
from tests.support.proposals import write_proposal
from tests.support.releases import command, promote, served
from tests.support.workspaces import Folder, harness, oracle, rows, write_rows

ADDRESS = "zoë.quill@example.org"
# In all that she wrote, and in what the model said of it. Nobody gives these to `erase`.
MARKERS = ("quill", "xylograph", "paraphrase", "customer-77")
HERS = {
    "train": 'Hello,\nmy "xylograph" came in a torn parcel',
    "search": "The xylograph shop sent a wrong invoice",
    "test": "Reset the xylograph account's password",
}
FEW_SHOT = """
def solve(self, query):
    shots = "\\n".join(f"Text: {each.input}\\nLabel: {each.label}" for each in self.examples)
    self.corpus.search(query, k=9)
    said = self.model(f"{shots}\\nText: {query}")
    return {"label": said.split()[0], "said": said}
"""


def reply(prompt):
    is_hers = any(word in prompt.rpartition("Text: ")[2] for word in ("xylograph", "quill"))
    return oracle(prompt) + " (a paraphrase)" * is_hers


async def propose(context):
    train = (context.folder / "train.jsonl").read_text()
    context.transcript.add(tool_step("bash", {"command": "cat train.jsonl"}, train))
    (context.folder / "notes.md").write_text(f"Keep this.\nAs in {HERS['train']}\n")
    source = harness(FEW_SHOT.replace("{shots}", "So: {shots}"), f"# As in: {HERS['train']!r}")
    write_proposal(context.folder, "quoting", source, "shots", hypothesis=f"Mends {HERS['train']!r}")


async def plant(folder):
    """Returns the id of a request that came with no identifier and no address."""
    chat = {
        "messages": [{"role": "user", "content": "Where did my xylograph go, then?"}],
        "user": "customer-77",
    }
    (export := folder.root.parent / "export.jsonl").write_text(json.dumps(chat))
    await to_thread(command, folder, "import", export, "--outcome", "failed")
    export.rename(export.with_stem("moved"))
    async with served(folder) as client:
        for split, text in HERS.items():
            _, said = await client.send("POST", "/predict", json={"input": text, "person": "customer-77"})
            await client.label(request_id=said["request_id"], label="login")
            await to_thread(
                add_labels,
                Workspace(folder.root),
                [Label(oracle(text), text, split=split.replace("test", "") or None)],
            )
        await client.predict(f"My invoice, please. {ADDRESS.upper()}")
        await client.predict(f"My invoice, please. joe.{ADDRESS.replace('quill', 'other')}")
        await client.send("POST", "/predict", json={"input": "my parcel", "person": 78})
        return (await client.predict("A xylograph invoice"))[1]["request_id"]


def log_in_prefect(root):
    (root / "store/prefect").mkdir(exist_ok=True)
    with closing(sqlite3.connect(root / "store/prefect/prefect.db")) as database, database:
        database.execute("pragma journal_mode = wal")
        database.execute("create table log (flow_run_id, message)")
        database.executemany(
            "insert into log values (1, ?)", [(markdown.text(f"Failed on {ADDRESS}"),), ("Fine",)]
        )


def test_the_whole_circle_leaves_no_byte(tmp_path, model, scripted_proposer, monkeypatch):
    folder, bucket = Folder(tmp_path / "workspace", model.url, train=3, search=3, test=3), MemoryBucket()
    monkeypatch.setattr(remote, "_bucket", lambda *_: bucket)
    monkeypatch.setattr("meta_harness.release.handover.FLUSH_AFTER_S", 0)
    scripted_proposer(propose)
    model.reply, root = reply, folder.root
    folder.write("shots", FEW_SHOT)
    folder.configure(search={"seeds": ["shots.py"], "racing": False}, proposer={"kind": "rules"})
    workspace = Workspace(root)
    workspace.evaluate("shots.py")
    promote(folder, "shots")
    anonymous = run(plant(folder))
    workspace.search(iterations=1)
    workspace.test("quoting", against="shots")
    promote(folder, "shots", force=True)
    compact_tables(Store(root / "store").generations)
    (root / "store/damaged").mkdir()
    (root / "store/damaged/steps-1.parquet").write_text(HERS["test"])
    log_in_prefect(root)
    assert dict(folder.sql("select split, input from samples where contains(input, 'xylograph')")) == HERS
    planted = {
        path.split("/")[1].partition("-")[0] for path in holders(root, *MARKERS) if path.startswith("store")
    }
    assert planted >= {
        "tables",
        "calls.sqlite",
        "joined.json",
        "frozen",
        "history.git",
        "corpora",
        "shown",
        "prefect",
    }

    workspace.push()
    remote.pull(stale := tmp_path / "stale", bucket.url)
    Store(stale / "store").append(
        "requests", [{"request_id": "f" * 24, "at": 1, "input": f"It is {ADDRESS}"}]
    )
    Store(stale / "store").append(
        "request_steps", [{"request_id": "e" * 24, "input": f"Text: {HERS['train']}"}]
    )
    (stale / "late.py").write_text(harness("def solve(self, query):\n    return {}", f"# {HERS['train']!r}"))
    Workspace(stale).evaluate("late.py")
    (stale / "late.py").unlink()
    spend = folder.sql("select count(*), sum(input_tokens) from charges")
    named = {"person": "customer-77", "request_ids": [anonymous], "words": [ADDRESS]}
    before, planned = holders(root, *MARKERS), workspace.erase(**named, dry_run=True)
    assert holders(root, *MARKERS) == before and not folder.sql("from erasures")
    done = workspace.erase(**named)
    assert (done.counts, done.left) == (planned.counts, planned.left)
    assert (
        done.counts.items() >= {"requests": 5, "labels": 5, "samples": 3, "imported trajectories": 1}.items()
    )
    assert folder.sql("select count(*), sum(input_tokens) from charges") == spend
    # The live release has learned from her, and goes on as it was tested.
    [left], [kept] = done.left, holders(root, *MARKERS)
    assert "promote shots --force" in left and kept.endswith("/store/joined.json")
    assert holders(root, HERS["search"], HERS["test"]) == set()

    assert workspace.evaluate("shots").score == 1
    promote(folder, "shots", force=True)
    assert "no longer reaches shots" in command(folder, "erase", "--person", "customer-77")
    remote.push(stale)
    workspace.pull()
    assert holders(root, *MARKERS) == holders(stale, *MARKERS) == set()
    sent = b"".join(text for each in bucket.objects.values() for text in unpacked(each.data)).lower()
    assert b"train ticket" in sent and not [marker for marker in MARKERS if marker.encode() in sent]

    assert len(folder.sql("from requests")) == 2 and folder.sql("select person from people") == [("78",)]
    assert (root / "view/notes.md").read_text() == f"Keep this.\n{ERASED}\n{ERASED}\n"
    assert (
        folder.sql("select count(*) from looks") == [(1,)]
        and len(LiveState.read(workspace.layout).stack) == 2
    )
    assert folder.sql("select status from statuses where candidate = 'quoting'") == [("pending",)]
    assert repair(workspace.layout, thorough=True) == []
    assert "1 erased before" in command(folder, "import", tmp_path / "moved.jsonl")
    assert (workspace.evaluate("quoting").score, workspace.rollback().candidate) == (1, "shots")
    assert holders(root, *MARKERS) == set()


async def test_a_client_erases_a_person_and_scores_stay_right(folder, model, monkeypatch):
    monkeypatch.setattr("meta_harness.release.handover.FLUSH_AFTER_S", 0)
    workspace, text, shared = Workspace(folder.root), HERS["search"], "Please send my invoice once more"
    await to_thread(add_labels, workspace, [Label("login", text, split="search", person="customer-77")])
    assert (await to_thread(workspace.search, 0)).frontier["score"].to_list() == pytest.approx([12 / 13])
    await to_thread(promote, folder, "ask")
    async with served(folder) as client:

        async def label(person):
            _, said = await client.predict(shared, headers={"X-Person": person})
            await client.label(request_id=said["request_id"], label="billing" if person == "bob" else "login")

        await label("customer-77")
        await label("bob")
        for body in ({}, {"words": ["invoice"]}, {"person": ["x"]}, {"request_ids": ["a b"]}, []):
            assert (await client.send("POST", "/erase", json=body))[0] == 400
        status, said = await client.send("POST", "/erase", json={"person": "customer-77"})
        assert (status, said["complete"], said["erased"]["trials"]) == (200, False, 1)
        assert (await client.predict("my parcel"))[1]["label"] == "shipping"
    calls = len(model.prompts)
    assert holders(folder.root, *MARKERS) == set()
    assert folder.sql("select score, n from leaderboard") == [(1, 12)]
    assert folder.sql("select targets from labels where is_current") == [(["billing"],)]
    assert "+0.0 points" in await to_thread(command, folder, "check") and len(model.prompts) == calls + 12


class KilledError(Exception):
    pass


def test_the_users_own_row_is_named_and_a_killed_erasure_is_finished(folder, tmp_path, monkeypatch):
    write_rows(
        folder.root / "search.csv", [*rows("search", 3), (f"xylograph invoice of {ADDRESS}", "billing")]
    )
    folder.write("ask", "def solve(self, query):\n    return {'label': self.model(query)}", f"# {ADDRESS}")
    folder.run_trials("ask")
    for words in ("a b", "Billing"):
        with pytest.raises(InputError, match=r"whole name|task's labels"):
            Workspace(folder.root).erase(words=words)
    with monkeypatch.context() as patch:
        patch.setattr("meta_harness.remote.erasing.remote_of", lambda _: "s3://team/tickets")
        patch.setattr(remote, "_bucket", Mock(side_effect=RemoteUnavailableError("It does not answer.")))
        left = " ".join(Workspace(folder.root).erase(words=ADDRESS).left)
    assert "s3://team/tickets is not erased yet" in left
    assert (
        "search.csv has 1 row" in left and "quote them: ask.py, search.csv" in left and "Your `ask`" in left
    )
    assert folder.sql("select score, n from leaderboard") == [(1, 4)]

    write_rows(folder.root / "search.csv", rows("search", 3))
    folder.write("ask", "def solve(self, query):\n    return {'label': self.model(query)}")
    steps = (plan, "rewrite_tables"), (history, "remove_old_commits")
    for number, (module, name) in enumerate(steps):
        workspace = Workspace(shutil.copytree(folder.root, tmp_path / name))
        with monkeypatch.context() as patch, pytest.raises(KilledError):
            patch.setattr(module, name, Mock(side_effect=KilledError))
            workspace.erase(words=ADDRESS)
        assert workspace.erase(words=ADDRESS).left == () if number % 2 else erasure.finish(workspace.layout)
        assert holders(workspace.root, *MARKERS) == set() and not erasure.finish(workspace.layout)


def test_a_mention_is_found_under_any_encoding_and_nothing_else_is_touched():
    draw = random.Random(0)
    texts = [
        'She said "it\'s 5\\6"\nname: Zoë\nand left the shop for good',
        "請把我的訂單寄到新的地址，謝謝你們",
        "a 😀 for you, Σοφία",
    ]
    for _ in range(150):
        word, text = (
            draw.choice([ADDRESS, "Ann O'Neil", "王小明", "Иван Петров", "555-0100"]),
            draw.choice(texts),
        )
        mentions, secret = Mentions([word], {text: pieces(text)}), draw.choice([word, word.upper(), text])
        value, depth = f"first line\nSee: {secret}\nlast line", draw.randrange(4)
        for _ in range(depth):
            value = json.dumps({"kept": 1, "text": value}, ensure_ascii=draw.random() < 0.5)
        assert mentions.mask(pa.array([value, "first line", None])).to_pylist() == [True, False, False]
        value = mentions.redact(value)
        for _ in range(depth):
            value = json.loads(value)["text"]
        assert set(value.split("\n")) == {"first line", ERASED, "last line"}
    others = ["joann@x.com", "mary.ann@x.com", "ann@x.com.au", "Annabel Lee", "55501001"]
    assert not any(map(Mentions(["ann@x.com", "Anna", "5550100"]).within, others))
    assert Mentions(["Ann Lee"]).redact("a\nby Ann\nLee.\nb") == f"a\n{ERASED}\n{ERASED}\nb"
