"""Assigns each label that was sent in to a split, once and for all."""

import json

from meta_harness.analysis.connection import Analysis, Row
from meta_harness.evaluation.joined import read_joined, split_by_content
from meta_harness.evaluation.project import Project
from meta_harness.evaluation.seen import seen_keys
from meta_harness.records import OPEN_SPLITS, input_key
from meta_harness.store.files import write_text


def waiting_labels(project: Project, analysis: Analysis) -> list[Row]:
    """The rows of `labels` that the data does not reflect yet, oldest first."""
    rows = analysis.rows('from labels where is_current order by "at", input_key')
    joined = read_joined(project.layout)
    return [row for row in rows if joined.get(row["input_key"], {}).get("targets", []) != row["targets"]]


def join_labels(project: Project, analysis: Analysis) -> int:
    """Makes the stored labels part of the data, and returns how many were new. Needs the writer's lock."""
    new = waiting_labels(project, analysis)
    if not new:
        return 0
    joined = read_joined(project.layout)
    samples = analysis.rows("select input, split from samples order by split in ('train', 'search')")
    places = {input_key(sample["input"]): sample["split"] for sample in samples}
    train_only = bool(project.domain.missing_columns())
    seen = seen_keys(project.layout)
    for row in new:
        key = row["input_key"]
        wanted = "train" if train_only else row["wanted_split"]
        split = places.get(key) or wanted or split_by_content(key, project.config.task)
        if key in seen and key not in places and split not in OPEN_SPLITS:
            split = "train"
        joined.setdefault(key, {"input": row["input"], "split": split})["targets"] = row["targets"]
    write_text(project.layout.joined, json.dumps(joined))
    return len(new)
