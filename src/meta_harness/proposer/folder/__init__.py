"""The proposer's folder, `view/`: copies of the train and search history, and nothing of any other split."""

import json
import os
import shutil
from collections.abc import Collection
from functools import partial
from pathlib import Path, PurePosixPath

from meta_harness.analysis.connection import Row, named_query
from meta_harness.analysis.lookup import trees_by_version
from meta_harness.core.media import sha256_of
from meta_harness.errors import RequestError
from meta_harness.evaluation.files import files_in, store_files
from meta_harness.evaluation.results import Results
from meta_harness.evaluation.seen import remember_open_splits
from meta_harness.inputs.corpus.entries import Entry
from meta_harness.proposer import instructions, toolkit
from meta_harness.proposer.checks.drafts import APP_FOLDER, Draft, read_drafts, write_draft
from meta_harness.proposer.folder.cache import FileCache, LinkedFiles, make_folder, remove
from meta_harness.proposer.folder.documents import DOCUMENTS, write_documents
from meta_harness.proposer.folder.imported import IMPORTED, write_imported
from meta_harness.proposer.folder.summary import describe_tables, summarize
from meta_harness.proposer.folder.tables import Tables, TableWriter, tables_shown
from meta_harness.proposer.folder.traces import TraceWriter
from meta_harness.proposer.folder.trajectories import TRAJECTORY
from meta_harness.proposer.journal import Journal
from meta_harness.proposer.tools.files import read_file, write_file
from meta_harness.records import HARNESS_FILE, OPEN_SPLITS, Tree, digest
from meta_harness.store.blobs import Blobs
from meta_harness.store.files import writing

NOTES = PurePosixPath("notes.md")
FILES = "files"
TOOLKIT = "toolkit"
TRAIN = "train.jsonl"
_TRAIN_FILES = 500
MAX_NOTES_BYTES = 1_000_000
_BRIEFED_NOTES_CHARS = 12_000
_ENTRIES = (
    "INSTRUCTIONS.md",
    "summary.md",
    "candidates",
    "parquet",
    IMPORTED,
    FILES,
    TRAIN,
    DOCUMENTS,
    TOOLKIT,
    "notes.md",
    "proposals",
)
_TIMED_CANDIDATES = 20


class ProposerFolder:
    """Creating one renders the folder, and rewrites only the files that are new or damaged.

    Each `member` of several proposers that work at once has a folder of its own.
    """

    def __init__(self, results: Results, member: int = 1) -> None:
        self._results, self.member = results, member
        self.home = results.layout.of_proposer(member)
        self.path = self.home.view
        private = self.home.store / "shown"
        self.tables = Tables(private / "tables")
        self._tree_of = trees_by_version(results.analysis, results.layout)
        self._blobs = Blobs(results.layout)
        self._inputs: dict[str, set[str]] = {split: set() for split in OPEN_SPLITS}
        with writing(self.path):
            private.mkdir(parents=True, exist_ok=True)
            self._files = FileCache(private / "cache.json")
            remember_open_splits(results.layout, results.task)
            writer = TableWriter(self.tables, results.analysis, results.task)
            self.names, self.visibility = list(writer.states), writer.visibility
            is_new = not os.path.lexists(self.path)
            self.summary = self._render(writer)
            if is_new:
                self._restore_work()
            self._files.save()

    def briefing(self) -> str:
        """What a proposer would otherwise spend its first replies to fetch."""
        settings, parts = self._results.task.config.proposer, [self.summary]
        if settings.history:
            notes = self.notes().strip() or "Nothing yet."
            rest = "\n… The file has the rest. Shorten it." * (len(notes) > _BRIEFED_NOTES_CHARS)
            parts.append(f"# Your notes.md\n\n{notes[:_BRIEFED_NOTES_CHARS]}{rest}\n")
        return "\n".join([*parts, describe_tables(self.tables.rows, tables_shown(settings))])

    def tree(self, version: str) -> Tree:
        return self._tree_of(version)

    def input_file(self, name: str) -> bytes | None:
        """An image or a PDF, if it is the input of a sample that the proposer may see."""
        if name in self._inputs["train"] or name in self._inputs["search"]:
            return self._blobs.get(sha256_of(name))
        return None

    def drafts(self) -> list[Draft]:
        return read_drafts(self.path, self._results.task.config.app)

    def notes(self) -> str:
        """notes.md, or the stored copy if that is no longer a plain file."""
        if (text := self._read_notes()) is None:
            stored = self._results.analysis.named("folder_notes", member=self.member)
            text = stored[0]["output"] if stored and self._results.task.config.proposer.history else ""
        return text

    def write_notes(self, text: str) -> None:
        if (found := self._read_notes()) != text:
            with writing(self.path):
                if found is None:
                    remove(self.path / NOTES)
                write_file(self.path, NOTES, text.encode())

    def restore_access(self) -> None:
        """Undoes a proposer's removing, replacing or locking the folders that the host reads next."""
        with writing(self.path):
            make_folder(self.path)
            make_folder(self.path / "proposals")

    def remove_scratch(self) -> None:
        """Removes scratch files, so that an iteration starts from the history and the notes alone."""
        with writing(self.path):
            make_folder(self.path, only=_ENTRIES)

    def _restore_work(self) -> None:
        """For an iteration that began on another machine."""
        if (journal := Journal.load(self._results.layout, self.member)) and not journal.finished:
            self.write_notes(journal.notes)
            for draft in journal.drafts:
                write_draft(self.path, draft)

    def _read_notes(self) -> str | None:
        try:
            return read_file(self.path, NOTES, MAX_NOTES_BYTES).decode(errors="replace")
        except (OSError, RequestError):
            return None

    def _render(self, writer: TableWriter) -> str:
        results, settings = self._results, self._results.task.config.proposer
        self.restore_access()
        # Scratch files may hold copies of what may no longer be shown.
        if self._files.changed("visibility", self.visibility):
            self.remove_scratch()
        make_folder(self.path / "candidates", only=self.names)
        traces = TraceWriter(results, writer, self.tables, self.path, self._files)
        with traces.writing():
            writer.write(self._files)
        self._copy_tables()
        self._copy_inputs()
        self._copy_toolkit()
        self._files.ensure(self.path / TRAIN, results.task.scope.id, self._write_train)
        write_documents(results, self.path, self._files)
        imported = write_imported(results, self.path, self._files)
        self._write_candidates(traces.places)
        summary = summarize(self.tables.rows, results.task.config, traces.shown(), imported, self._speeds())
        summary += self._conflict()
        self._files.text(self.path / "summary.md", summary)
        self._files.text(
            self.path / "INSTRUCTIONS.md",
            instructions.render(
                results.task.config, results.task.root, results.task.domain, has_files=results.task.has_files
            ),
        )
        self.write_notes(self.notes() if settings.history else "")
        return summary

    def _conflict(self) -> str:
        """Offers the first proposer a merge that could not be made line by line."""
        settings = self._results.task.config.proposer
        if self.member > 1 or not (settings.history and settings.sees_summaries):
            return ""
        return "".join(
            f"\n## A merge to make\n\n{row['parent']} and {row['other_parent']} fixed different "
            f"samples, but their edits overlap in {row['conflict']}. If one candidate can do what both "
            f"do, write it as proposals/{row['candidate']}, with the parent {row['parent']}. Under that "
            "name it descends from both.\n"
            for row in self._results.analysis.named("folder_conflict")
        )

    def _speeds(self) -> list[Row] | None:
        """None where there is neither a choice of model nor a goal of cost or speed."""
        config = self._results.task.config
        if not (config.models or config.objective.minimize or config.objective.is_timed):
            return None
        leaders = [row["candidate"] for row in self.tables.rows("select candidate from frontier")]
        names = [*leaders, *self.names[-_TIMED_CANDIDATES:]]
        return self._results.analysis.named("summary_models", candidates=names) if names else []

    def _copy_tables(self) -> None:
        shown = tables_shown(self._results.task.config.proposer)
        make_folder(self.path / "parquet", only=shown)
        for table in shown:
            files = self.tables.files(table)
            make_folder(folder := self.path / "parquet" / table, only={file.name for file in files})
            for file in files:
                self._files.copy(file, folder / file.name)

    def _copy_toolkit(self) -> None:
        if self._results.task.config.app:
            remove(self.path / TOOLKIT)
            return
        make_folder(self.path / TOOLKIT, only=[f"{module}.py" for module in toolkit.MODULES])
        for module in toolkit.MODULES:
            self._files.text(self.path / TOOLKIT / f"{module}.py", toolkit.source(module))

    def _write_train(self, path: Path) -> None:
        """Each train row as `learn` is given it, with what the domain adds to it in the corpus."""
        task = self._results.task
        with path.open("w", encoding="utf-8") as file:
            for sample in task.samples("train"):
                row = {"sample_id": sample.sample_id, "dataset": sample.dataset, "input": sample.input}
                added = task.domain.shape_document(Entry(sample.input, sample.target, sample.sample_id, {}))
                rest = {"label": sample.target, "labels": sample.targets, "metadata": added.metadata}
                file.write(json.dumps(row | rest, ensure_ascii=False) + "\n")

    def _copy_inputs(self) -> None:
        datasets = [each for each in self._results.task.datasets.values() if each.files]
        if not datasets:
            remove(self.path / FILES)
            return
        store_files(datasets, self._blobs)
        for split in ("train",) if self._results.task.config.proposer.sees == "scores" else OPEN_SPLITS:
            names = (name for each in datasets for name in files_in(each, split))
            self._inputs[split] = {name for name in names if sha256_of(name) in self._blobs}
        copied = self._inputs["search"].union(sorted(self._inputs["train"])[:_TRAIN_FILES])
        make_folder(self.path / FILES, only=copied)
        for name in copied:
            copy = partial(shutil.copyfile, self._blobs.path(sha256_of(name)))
            self._files.ensure(self.path / FILES / name, name, copy)

    def _write_candidates(self, traced: Collection[str]) -> None:
        config, files = self._results.task.config, self._files
        linked = LinkedFiles(files, self.home.shown_files, APP_FOLDER if config.app else "")
        for row in self.tables.rows(named_query("folder_scores")):
            name = row["candidate"]
            folder, key = self.path / "candidates" / name, digest(row, name in traced)
            # A lone harness's folder holds no folder but that of its traces, so one look tells its state.
            is_whole = (
                not config.app and row["version"] == digest(row["source"]) and files.is_current(folder, key)
            )
            if not is_whole:
                self._write_candidate(folder, row, linked, name in traced)
                files.record(folder, key)
        linked.finish()

    def _write_candidate(self, folder: Path, row: Row, linked: LinkedFiles, has_traces: bool) -> None:
        tree, source, earlier = self.tree(row["version"]), row.pop("source"), row.pop("parent_source")
        texts = {}
        if not self._results.task.config.app:
            texts = {HARNESS_FILE: source} if HARNESS_FILE in tree.files else {}
            texts |= {"parent.py": earlier} if earlier else {}
        row["metrics"] = json.loads(row["metrics"] or "{}")
        texts["score.json"] = json.dumps(row, indent=2, ensure_ascii=False) + "\n"
        make_folder(folder)
        others = linked.show(tree, row["version"], folder)
        make_folder(folder, only=[*texts, *others, *[TRAJECTORY] * has_traces])
        for file, text in texts.items():
            self._files.text(folder / file, text)
