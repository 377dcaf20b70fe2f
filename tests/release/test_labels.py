from asyncio import to_thread

import pytest

from meta_harness.errors import InputError
from meta_harness.proposer.folder import ProposerFolder
from meta_harness.serving.labels import Label, add_labels
from meta_harness.store.compaction import compact_tables
from meta_harness.store.tables import Store
from meta_harness.workspace import Workspace
from tests.support.releases import RECALL, command, promote, served
from tests.support.workspaces import ASK, rows, write_rows

NEW_PARCEL = "zone: near\nby\nkilos: 5"


def join(folder):
    with folder.open(labels=True) as run:
        found = run.results.analysis.rows("select input, split, target from samples")
    assert len({row["input"].lower() for row in found}) == len(found)
    return {row["input"]: (row["split"], row["target"]) for row in found}


def add(folder, *labels):
    return add_labels(Workspace(folder.root), labels)


def test_labels_join_at_the_next_search_and_never_move(folder):
    before, new = join(folder), [Label(label, text) for text, label in rows("new", 60)]
    assert (add(folder, *new), add(folder, *new)) == (60, 0)
    assert folder.sql("select count(*) from samples") == [(30,)]
    first = join(folder)
    sealed = [text for text, (split, _) in first.items() if split == "test" and text not in before]
    seen = next(text for text, (split, _) in first.items() if split == "train" and text not in before)
    assert len(first) == 90 and 5 < len(sealed) < 25 and before.items() <= first.items()

    in_file = "test ticket 0 about my invoice"
    add(folder, Label("login", sealed[0].upper(), split="train"), Label("Shipping.", in_file, split="train"))
    add(
        folder,
        Label("billing", sealed[1]),
        Label("login", sealed[1]),
        Label("login", "shown", split="search"),
    )
    command(folder, "label", "billing", "--input", "shown")
    write_rows(folder.root / "test.csv", [*rows("test", 12), (seen, "login")])
    changes = {sealed[0]: ("test", "login"), sealed[1]: ("test", "login"), in_file: ("test", "shipping")}
    assert join(folder) == first | changes | {"shown": ("search", "billing")}


def test_one_bad_label_stores_none(folder):
    for bad, reason in [
        (Label("biling", "text"), "not a label"),
        (Label(["billing", "login"], "text"), "not several"),
        (Label(" ", "text"), "Give 1 to"),
        (Label("billing", " "), "empty"),
        (Label("billing"), "either"),
        (Label("billing", request_id="none"), "No served request"),
        (Label("billing", "text", split="test"), "train or search"),
    ]:
        with pytest.raises(InputError, match=reason):
            add(folder, Label("billing", "good"), bad)
    assert folder.sql("from labels") == []


async def test_a_served_input_that_lands_in_test_is_kept_from_the_proposer(folder):
    await to_thread(folder.evaluate, "recall", RECALL)
    await to_thread(promote, folder, "recall")
    async with served(folder) as client:
        replies = [(await client.predict(text))[1] for text, _ in rows("served", 20)]
        labels = [{"request_id": reply["request_id"], "label": reply["label"]} for reply in replies]
        assert await client.send("POST", "/labels", json=labels) == (200, {"received": 20, "new": 20})
        assert (await client.label(input="typed in", label="login"))[0] == 200
        assert (await client.label(input=1, label="login"))[0] == 400
        await client.predict("never labelled")
    places = await to_thread(join, folder)
    await to_thread(folder.evaluate, "recall")

    def shown():
        with folder.open() as run:
            ProposerFolder(run.results)
        files = [path for path in (folder.root / "view").rglob("*") if path.is_file()]
        tables = [
            folder.sql("from read_parquet(?)", str(path)) for path in files if path.suffix == ".parquet"
        ]
        return str(tables) + "".join(path.read_text() for path in files if path.suffix != ".parquet")

    view = await to_thread(shown)
    by_split = {(places[text][0], text in view) for text, _ in rows("served", 20)}
    assert by_split == {("train", True), ("search", True), ("test", False)}
    assert "never labelled" not in view


async def test_a_server_finds_requests_and_labels_wherever_they_are_stored(folder):
    await to_thread(folder.evaluate, "recall", RECALL)
    await to_thread(promote, folder, "recall")
    store = Store(Workspace(folder.root).layout.store)
    store.append("requests", [{"request_id": "f" * 24, "input": "from an earlier release"}])

    async def new(**label):
        return (await client.label(**label))[1]["new"]

    async with served(folder) as client:
        served_id = (await client.predict("my parcel"))[1]["request_id"]
        assert await new(request_id="f" * 24, label="login") == 1
        assert [await new(request_id=served_id, label=each) for each in ("login", "login")] == [1, 0]
        assert await to_thread(add, folder, Label("billing", "my parcel")) == 1
        await to_thread(compact_tables, store.generations)
        assert [await new(request_id=served_id, label=each) for each in ("billing", "login")] == [0, 1]
    assert folder.sql("select input, targets from labels where is_current order by input") == [
        ("from an earlier release", ["login"]),
        ("my parcel", ["login"]),
    ]


@pytest.mark.parametrize("domain", ["custom", "math"])
async def test_other_domains_are_served_and_graded_by_sent_labels(folder, model, domain):
    for split, count in (("train", 1), ("search", 2), ("test", 3)):
        write_rows(folder.root / f"{split}.csv", [(f"{split} sum {count}", "4")])
    folder.configure(task={"domain": domain})
    model.reply = lambda prompt: "4"
    add(folder, Label("5", "another question", split="search"))
    await to_thread(join, folder)
    assert (await to_thread(folder.evaluate, "ask", ASK.replace("label", "answer")))["score"] == 0.5
    await to_thread(promote, folder, "ask")
    async with served(folder) as client:
        assert (await client.predict("two and two"))[1]["answer"] == "4"


def priced(folder, header, row):
    """A scorer whose feedback is the row's cells, and a label for a new input that is meant for search."""
    for number, split in enumerate(("train", "search", "test")):
        (folder.root / f"{split}.csv").write_text(f"{header}\n{row.format(number)}\n")
    scorer = "def score(sample, output):\n    return {'score': 0, 'feedback': '|'.join(cells(sample))}\n"
    scorer += "def cells(sample):\n    return [sample.columns[name] for name in sorted(sample.columns)]\n"
    (folder.root / "own.py").write_text(scorer)
    task = {"domain": "custom", "input": ["zone", "note", "kilos"], "label": "price"}
    folder.configure(task=task, custom={"scorer": "own.py:score"})
    add(folder, Label("14", NEW_PARCEL, split="search"))


def scored(folder):
    folder.run_trials("ask", ASK.replace("label", "answer"))
    return [
        row[0] for row in folder.sql("select feedback from trials where split = 'search' order by target")
    ]


def test_a_custom_scorer_finds_every_column_in_a_new_row(folder):
    priced(folder, "zone,note,Kilos,Price", "far,a,{},9")
    join(folder)
    assert scored(folder) == ["5|14||near\nby", "1|9|a|far"]


def test_a_new_row_that_lacks_a_column_is_never_scored(folder):
    priced(folder, "zone,note,kilos,price,customer", "far,a,{},9,trade")
    add(folder, Label("7", "zone: far\nnote: a\nkilos: 1"))
    assert join(folder)[NEW_PARCEL] == ("train", "14")
    assert scored(folder) == ["trade|1|a|7|far"]

    # As if it had joined under a scorer that reads no column.
    workspace = Workspace(folder.root)
    workspace.layout.joined.write_text(workspace.layout.joined.read_text().replace("train", "search"))
    assert NEW_PARCEL not in join(folder)
    assert scored(folder) == ["trade|1|a|7|far"]
    with folder.open() as run:
        (dataset,) = run.results.task.datasets.values()
    assert "lack the columns customer: 0 are in train, and 1 of search" in dataset.notes[-1]


async def test_a_label_is_corrected_and_withdrawn_after_it_joined_and_keeps_its_split(folder):
    before, workspace = await to_thread(join, folder), Workspace(folder.root)
    in_file = "search ticket 0 about my invoice"
    add(folder, Label("login", in_file), *(Label(label, text) for text, label in rows("new", 20)))
    first = await to_thread(join, folder)
    new = {split: text for text, (split, _) in first.items() if text not in before}
    async with served(folder) as client:
        assert (await client.label(input=new["test"], label=None))[0] == 400
        assert await client.label(input=new["test"], withdraw=True) == (200, {"received": 1, "new": 1})
    assert "Withdrawn" in command(folder, "label", "--withdraw", "--input", new["train"])
    assert [workspace.label(None, input=text) for text in (in_file, in_file, "never sent")] == [1, 0, 0]
    other = next(label for label in ("login", "billing") if label != first[new["search"]][1])
    assert workspace.label(other, input=new["search"])
    expected = first | {in_file: before[in_file], new["search"]: ("search", other)}
    assert await to_thread(join, folder) == {
        k: v for k, v in expected.items() if k not in (new["test"], new["train"])
    }

    add(folder, Label("login", new["test"], split="train"))
    assert (await to_thread(join, folder))[new["test"]] == ("test", "login")
    history = 'select action, previous_targets from labels where input = ? order by "at"'
    assert folder.sql(history, new["test"]) == [
        ("given", None),
        ("withdrawn", [first[new["test"]][1]]),
        ("given", None),
    ]
    assert folder.sql(history, new["search"])[-1] == ("corrected", [first[new["search"]][1]])
