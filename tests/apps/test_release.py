"""An app that is released, served, checked and scored under other models."""

import json
import shutil

import pytest

from meta_harness.errors import InputError
from meta_harness.flows.scheduled import nightly
from meta_harness.release import live
from meta_harness.release_check import check_release
from meta_harness.workspace import Workspace
from tests.support.apps import propose
from tests.support.releases import command, served
from tests.support.workspaces import oracle, rows, write_rows

ENTRY = """
from pathlib import Path

from bot.client import ask


def classify(order):
    prompt = Path("prompts/triage.txt").read_text()
    return {"label": ask(prompt, order["text"], model="small"), "items": order["items"]}
"""


@pytest.fixture
def orders(app, model):
    """Its rows are objects, it calls a further model, and `reads` mends its prompt."""
    model.reply = lambda prompt: oracle(prompt) if "Read" in prompt else "billing"
    for split in ("train", "search", "test"):
        lines = ({"text": text, "items": [1], "category": label} for text, label in rows(split, 12))
        (app.root / f"{split}.jsonl").write_text("\n".join(map(json.dumps, lines)))
        app.configure(task={split: f"{split}.jsonl", "input": ["text", "items"]})
    app.configure(models={"small": app.settings["model"] | {"name": "small"}})
    app.edit({"bot/triage.py": ENTRY})
    propose(app, "reads", {"prompts/triage.txt": b"Read it.\n"})
    Workspace(app.root).search(iterations=0)
    return app


async def test_a_release_serves_objects_after_the_repository_is_gone(orders, model):
    workspace = Workspace(orders.root)
    workspace.promote("baseline")
    workspace.promote("reads", force=True)
    shutil.rmtree(orders.app)
    del orders.settings["models"]
    orders.configure(app={"entry": "other:run"})

    async with served(orders) as client:
        order = {"items": [2, {"size": "L"}], "text": "my parcel"}
        answer = await client.until(200, order)
        assert (answer["label"], answer["items"]) == ("shipping", order["items"])
        assert (await client.predict({"text": "my password"}))[1]["items"] is None
        for wrong in ("my parcel", {"colour": "red"}, [1]):
            assert await client.predict(wrong) == (
                400,
                {"error": "`input` is an object with the keys text, items."},
            )
        assert (await client.label(request_id=answer["request_id"], label="shipping"))[1]["new"] == 1
        assert (await client.label(input=order, label="shipping"))[1]["new"] == 0
        known = {"items": [1], "text": "search ticket 0 about my invoice"}
        assert (await client.label(input=known, label="login"))[1]["new"] == 1
        assert "prompts/triage.txt" in (await client.send("GET", "/candidate?name=reads"))[1]
        workspace.rollback()
        assert (await client.until(200, order))["candidate"] == "baseline"
    assert orders.sql("select split from samples join labels using (input)") == [("search",)]

    model.reply = lambda _: "nothing"
    checked = check_release(workspace)
    assert (checked.released_score, checked.score) == (pytest.approx(1 / 3), 0)


def test_transfer_and_show(app, model):
    app.configure(transfer={"big": app.settings["model"] | {"name": "big"}})
    [row] = json.loads(command(app, "transfer", "baseline", "--json"))["results"]
    assert (row["score"], {request["model"] for request in model.requests}) == (1, {"big"})
    with pytest.raises(InputError, match="export patch baseline"):
        command(app, "show", "baseline", "--source")


def test_a_nightly_search_follows_the_repository_and_promotes(app, model, in_process):
    model.reply = lambda prompt: oracle(prompt) if "Read" in prompt else "billing"
    app.configure(schedule={"test": True, "promote": True})
    write_rows(app.root / "test.csv", rows("test", 24))
    propose(app, "reads", {"prompts/triage.txt": b"Read it.\n"})
    workspace = Workspace(app.root)
    workspace.evaluate("baseline")
    workspace.promote("baseline")
    app.edit({"bot/later.py": "LATER = 1\n"})

    nightly(app.root, more=0)
    release = live(workspace)
    assert release.candidate == "reads"
    assert "bot/later.py" in release.harness(workspace.layout).tree.files
