"""The proposer's working folder: copies of the train and search history, and nothing of any other split."""

import glob
import json
import shutil
from functools import partial
from pathlib import Path, PurePosixPath

from meta_harness.analysis.connection import named_query
from meta_harness.errors import RequestError
from meta_harness.evaluation.results import Results
from meta_harness.proposer import instructions
from meta_harness.proposer.summary import summarize
from meta_harness.proposer.tools.files import read_file, write_file
from meta_harness.proposer.view.export import Export
from meta_harness.proposer.view.imported import IMPORTED, write_imported
from meta_harness.proposer.view.integrity import Seals, make_folder, remove
from meta_harness.proposer.view.moved import Moved
from meta_harness.proposer.view.tables import Tables, tables_shown
from meta_harness.records import digest
from meta_harness.store.files import write_text, writing

NOTES = PurePosixPath("notes.md")
MAX_NOTES_BYTES = 1_000_000
_ENTRIES = ("INSTRUCTIONS.md", "summary.md", "candidates", "parquet", IMPORTED, "notes.md", "proposals")


class View:
    """A workspace's view, as rendered when this was made. Rendering rewrites only what is new or damaged."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self.path = results.layout.view
        private = results.layout.store / "shown"
        self.tables = Tables(private / "tables")
        with writing(self.path):
            private.mkdir(exist_ok=True)
            self._seals = Seals(private / "seals.json")
            self._moved = Moved(results, private / "moved.json")
            if self._moved.is_new:
                self._set_notes_aside(private)
            self._export = Export(results, self.tables, self._seals, self._moved)
            self.names, self.context = self._export.names, self._export.context
            self.summary = self._render()
            self._seals.save()

    def notes(self) -> str:
        """notes.md, or the stored copy if that is no longer a plain file."""
        if (text := self._read_notes()) is None:
            stored = self._results.analysis.named("view_notes", after=self._moved.iteration)
            text = stored[0]["output"] if stored and self._results.task.config.proposer.history else ""
        return self._moved.redact(text)

    def write_notes(self, text: str) -> None:
        if (found := self._read_notes()) != text:
            with writing(self.path):
                if found is None:
                    remove(self.path / NOTES)
                write_file(self.path, NOTES, text.encode())

    def reclaim(self) -> None:
        """Makes the folders usable again after a proposer has had them."""
        with writing(self.path):
            make_folder(self.path)
            make_folder(self.path / "proposals")

    def tidy(self) -> None:
        """Removes scratch files, so that an iteration starts from the history and the notes alone."""
        with writing(self.path):
            make_folder(self.path, only=_ENTRIES)

    def _set_notes_aside(self, private: Path) -> None:
        self.reclaim()
        if notes := self._read_notes():
            write_text(private / f"notes-{digest(notes)}.md", notes)
        self.write_notes("")
        self._moved.save()

    def _read_notes(self) -> str | None:
        try:
            return read_file(self.path, NOTES, MAX_NOTES_BYTES).decode(errors="replace")
        except (OSError, RequestError):
            return None

    def _render(self) -> str:
        results, settings = self._results, self._results.task.config.proposer
        self.reclaim()
        # Scratch files may hold copies of what may no longer be shown.
        if self._seals.changed("context", self.context):
            self.tidy()
        self._export.write()
        self._copy_tables()
        imported = write_imported(results, self.path, self._seals)
        summary = summarize(self.tables.rows, results.task.config, self._write_candidates(), imported)
        self._seals.text(self.path / "summary.md", summary)
        self._seals.text(
            self.path / "INSTRUCTIONS.md",
            instructions.render(results.task.config, results.task.root, results.task.domain),
        )
        self.write_notes(self.notes() if settings.history else "")
        return summary

    def _copy_tables(self) -> None:
        shown = tables_shown(self._results.task.config.proposer)
        make_folder(self.path / "parquet", only=shown)
        for table in shown:
            files = self.tables.files(table)
            make_folder(folder := self.path / "parquet" / table, only={file.name for file in files})
            for file in files:
                self._seals.ensure(
                    folder / file.name, self._export.file_keys[file], partial(shutil.copyfile, file)
                )

    def _write_candidates(self) -> int:
        """Returns the bytes of all trajectories."""
        keys = self._export.keys if self._results.task.config.proposer.sees_traces else {}
        make_folder(self.path / "candidates", only=self.names)
        trace_bytes = 0
        for row in self.tables.rows(named_query("view_scores")):
            name = row["candidate"]
            folder = self.path / "candidates" / name
            sources = {"harness.py": row.pop("source")}
            if earlier := row.pop("parent_source"):
                sources["parent.py"] = earlier
            make_folder(folder, only=[*sources, "score.json", *["trajectory"] * (name in keys)])
            for file, source in sources.items():
                self._seals.text(folder / file, source)
            row["metrics"] = dict(row["metrics"] or ())
            self._seals.text(folder / "score.json", json.dumps(row, indent=2, ensure_ascii=False) + "\n")
            if name in keys:
                trace_bytes += self._seals.ensure(
                    folder / "trajectory", keys[name], partial(self._trajectories, name)
                )
        return trace_bytes

    def _trajectories(self, candidate: str, folder: Path) -> None:
        folder.mkdir()
        files = {table: glob.escape(str(self.tables.file(table, candidate))) for table in ("trials", "steps")}
        cursor = self.tables.connection.execute(named_query("view_trajectories"), files)
        while rows := cursor.fetchmany(256):
            for sample_id, text in rows:
                (folder / f"{sample_id}.jsonl").write_bytes(text.encode())
