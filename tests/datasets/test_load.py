import json
import pickle
import re
import tempfile
import tracemalloc
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meta_harness.core.config.task import DatasetConfig, ReadingConfig
from meta_harness.domains.custom.rows import read_whole_rows
from meta_harness.errors import InputError
from meta_harness.evaluation.project import Project
from meta_harness.inputs.datasets import json_lists, table
from meta_harness.inputs.datasets.load import load_dataset
from meta_harness.inputs.datasets.read import read_table


@pytest.fixture
def load(tmp_path):
    def load(*, settings=None, categorical=True, **files):
        for name, rows in files.items():
            (tmp_path / f"{name}.csv").write_text("text,label\n" + rows.replace("/", "\n"))
        paths = {name: f"{name}.csv" for name in files if name != "far"}
        config = DatasetConfig(**paths, **(settings or {}))
        return load_dataset(tmp_path, "main", config, categorical=categorical)

    return load


def test_labels_come_from_train_and_the_settings(load):
    data = load(
        train="b,Card_Lost/a,Card_Lost/c,card lost", search="d,CARD LOST/e,new", settings={"labels": ("A",)}
    )
    assert data.labels == ("A", "Card_Lost")
    assert [(s.input, s.target) for s in data.splits["train"]] == [(text, "Card_Lost") for text in "bac"]
    assert [s.target for s in data.splits["search"]] == ["Card_Lost", "new"]
    assert data.notes == ("search.csv: 1 row has a label that is not in train or `labels` (kept): row 3.",)


def test_the_test_split_changes_nothing_that_a_search_sees(load):
    files = {"train": "a,x", "search": "b,new/h,x"}
    without, sealed = load(**files), load(**files, test="a,y/c,NEW/d,NEW/e,X/f,X/g,['p' 'q']")
    assert [s.target for s in sealed.splits.pop("test")] == ["new", "new", "x", "x", "p; q"]
    assert (sealed.splits, sealed.labels, sealed.multi_label) == (without.splits, without.labels, False)


def test_overlap_leaves_the_sealed_splits_and_is_reported(load):
    data = load(
        train="a b,x", search="c,x/A B,x", test="A  b,x/d,x", far="C,x/d,x", settings={"ood": ("far.csv",)}
    )
    inputs = {split: [s.input for s in samples] for split, samples in data.splits.items()}
    assert inputs == {"train": ["a b"], "search": ["c"], "test": ["d"], "ood:far": ["d"]}
    assert [note.split(":")[0] for note in data.notes if "overlap" in note] == [
        "search.csv",
        "test.csv",
        "far.csv",
    ]


def test_repeats_are_kept_under_ids_that_ignore_position(load):
    data, moved = load(search="a,x/a,x/a,y/b,x"), load(search="new,x/b,x/a,y/a,x/a,x")
    ids = {s.sample_id for s in data.splits["search"]}
    assert len(ids) == 4 and ids < {s.sample_id for s in moved.splits["search"]}
    assert all(re.fullmatch(r"[0-9a-f]{12}(-2)?", sample_id) for sample_id in ids)
    assert data.splits["train"] == []
    assert "duplicate" in data.notes[0] and "row 3" in data.notes[0]
    assert "conflicting" in data.notes[1] and "row 4" in data.notes[1]


def test_several_labels(load):
    files = {"train": "a,x;y/b,x/c,y", "search": "d,Y;x;y/e,x"}
    data = load(**files, settings={"label_separator": ";"})
    sample = data.splits["search"][0]
    assert (data.multi_label, data.labels, sample.targets, sample.target) == (
        True,
        ("x", "y"),
        ("y", "x"),
        "y; x",
    )
    assert "label_separator" in load(**files).notes[-1]


def test_free_text_targets_are_left_alone(load):
    data = load(train="a,Yes./b,yes", search="c,[1]", categorical=False)
    assert [s.target for rows in data.splits.values() for s in rows] == ["Yes.", "yes", "[1]"]
    assert (data.labels, data.notes) == ((), ())


@pytest.mark.parametrize(
    ("files", "message"), [({"search": ""}, "has no rows"), ({"search": "a,x", "test": "A,x"}, "only inputs")]
)
def test_a_scored_split_needs_rows(load, files, message):
    with pytest.raises(InputError, match=message):
        load(**files)


def test_a_search_split_that_no_harness_could_get_right_is_refused(load):
    files = {"train": "a,billing/b,login", "search": "c,0/d,1"}
    with pytest.raises(InputError, match=r"search.csv: none of its labels \('0', '1'\) occurs in train"):
        load(**files)
    assert len(load(**files, settings={"labels": ("0", "1")}).splits["search"]) == 2


def test_plain_and_unusual_inputs_are_compared_alike(load):
    data = load(search="Strasse 1,x/CAFÉ,x", test="Straße\t1,x/cafe\u0301,x/ｓtrasse 1,x/strasse 2,x")
    assert [sample.input for sample in data.splits["test"]] == ["strasse 2"]


@given(st.lists(st.text("aé語 ", min_size=1, max_size=300).map("x{}x".format), min_size=1, max_size=12))
def test_inputs_on_disk_are_the_inputs_in_memory(texts):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        Path(folder, "a.csv").write_text("text,label\n" + "".join(f"{text},y\n" for text in texts), "utf-8")
        held = load_dataset(Path(folder), "main", DatasetConfig(search="a.csv"))
        patch.setattr("meta_harness.inputs.datasets.spool.IN_MEMORY_CHARS", 200)
        patch.setattr(table, "FIRST_PART_ROWS", 2)
        spooled = load_dataset(Path(folder), "main", DatasetConfig(search="a.csv"))
    samples = spooled.splits["search"]
    assert [sample.input for sample in samples] == texts
    assert spooled == held
    assert pickle.loads(pickle.dumps(samples)) == samples
    assert replace(samples[-1], target="z").input == texts[-1]


@pytest.mark.parametrize(
    ("domain", "suffix"), [("classification", "csv"), ("custom", "jsonl"), ("math", "json")]
)
def test_a_large_file_is_never_in_memory_whole(tmp_path, monkeypatch, domain, suffix):
    monkeypatch.setattr("meta_harness.inputs.datasets.spool.IN_MEMORY_CHARS", 100_000)
    monkeypatch.setattr(table, "_PART_BYTES", 100_000)
    monkeypatch.setattr(table, "FIRST_PART_ROWS", 10)
    monkeypatch.setattr(json_lists, "CHUNK_CHARS", 50_000)
    texts = [f"{n} {'word' * 2500}." for n in range(1000)]
    labels = [f"{text} So \\boxed{{1}}." for text in texts] if domain != "classification" else "y"
    frame, path = pl.DataFrame({"text": texts, "label": labels}), tmp_path / f"a.{suffix}"
    getattr(frame, f"write_{suffix.replace('jsonl', 'ndjson')}")(path)
    (tmp_path / "meta-harness.toml").write_text(f'[task]\ndomain = "{domain}"\nsearch = "{path.name}"\n')
    project = Project(tmp_path)
    assert project.domain.name == domain
    tracemalloc.start()
    try:
        samples = project.read_task().samples("search")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 3
    assert [sample.input for sample in samples] == texts
    assert samples[-1].targets == ({"classification": "y", "custom": labels[-1], "math": "1"}[domain],)


_VALUES = st.recursive(
    st.text('a"\\]},é ', max_size=5) | st.integers(-(2**62), 2**62) | st.floats() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=3,
)
_ROWS = st.lists(st.fixed_dictionaries({"text": _VALUES}, optional={"label": _VALUES}), max_size=4)


@given(
    _ROWS | st.dictionaries(st.sampled_from(["data", "dev", "text"]), _ROWS | _VALUES),
    st.integers(1, 30),
    st.sampled_from(["", "\n", "\n[]", ","]),
)
def test_json_in_chunks_reads_as_json_read_whole(document, chunk, ending):
    def read(path):
        try:
            found = read_table(path, DatasetConfig(search="a.json").for_split("search"))
        except InputError as error:
            return str(error)
        return [(column.name, column.to_list()) for column in found.columns], found.numbers, found.unit

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        (path := Path(folder, "a.json")).write_text(json.dumps(document, indent=chunk % 2 or None) + ending)
        whole = read(path)
        patch.setattr(json_lists, "CHUNK_CHARS", chunk)
        assert read(path) == whole


def test_a_column_that_comes_late_is_in_every_row_of_the_custom_domain(tmp_path, monkeypatch):
    rows = [{"text": str(n), "label": "y"} for n in range(20)] + [{"text": "x", "label": "y", "late": 1}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    whole = read_whole_rows(path, ReadingConfig()).frame
    monkeypatch.setattr(table, "FIRST_PART_ROWS", 10)
    assert read_whole_rows(path, ReadingConfig()).frame.equals(whole)
    assert '"late":""' in whole["cell"][0]
