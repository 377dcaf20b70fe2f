"""Small real workspaces, a scripted model for them, and the command line."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from unittest.mock import ANY, patch

import pytest
import tomli_w
from click.testing import CliRunner

from meta_harness.cli import cli
from meta_harness.errors import MetaHarnessError
from meta_harness.store.compaction import compact_tables
from meta_harness.workspace import Workspace
from tests.support.model_server import ModelServer

LABELS = ("billing", "login", "shipping")
WORDS = {"billing": "invoice", "login": "password", "shipping": "parcel"}
# For comparing results: each run of a harness is timed anew.
ANY_LATENCY = {"latency_p50_s": ANY, "latency_p95_s": ANY}
ASK = """
def solve(self, query):
    return {"label": self.model(query)}
"""


def rows(split, count):
    """Each text names its split and number, and holds the word that gives its label away."""
    return [(f"{split} ticket {n} about my {WORDS[LABELS[n % 3]]}", LABELS[n % 3]) for n in range(count)]


def oracle(prompt):
    """The right label of the last ticket in the prompt."""
    word = re.findall("|".join(WORDS.values()), prompt)[-1:]
    return next((label for label in LABELS if [WORDS[label]] == word), "unknown")


def write_rows(path, table):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "category"), *table])


def harness(body="pass", preamble=""):
    """The source of a harness with this class body."""
    head = f"from meta_harness.harness import BaseHarness, Document, RequestError\n{preamble}\n\n"
    return f"{head}class Harness(BaseHarness):\n{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n"


def result_of(search, name):
    return search.results.analysis.named("result", candidate=name)[0]


def contents(root):
    """Every file below a folder, with its bytes. SQLite's shared memory changes with each reader."""
    return {
        path: path.read_bytes() for path in root.rglob("*") if path.is_file() and path.suffix != ".sqlite-shm"
    }


def compact(search):
    result = compact_tables(search.results.store.generations)
    search.project.analysis().close()
    return result


def run_read_only(folder, script, cwd):
    """What a shell script prints while the workspace is mounted read-only. In it, `"$@"` is the command."""
    unshare = ["unshare", "--mount", *["--map-root-user"] * bool(os.getuid()), "sh", "-ec"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("no mount namespace can be made here")
    mounted = [*unshare, f'mount --bind -o ro "$0" "$0"; {script}', folder.root, *folder.command()]
    done = subprocess.run(mounted, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Folder:
    """A workspace on disk whose seed `ask` sends each input to the model as it is."""

    def __init__(self, root, url, *, train=6, search=12, test=12):
        self.root = root
        root.mkdir(exist_ok=True)
        for split, count in (("train", train), ("search", search), ("test", test)):
            write_rows(root / f"{split}.csv", rows(split, count))
        self.write("ask", ASK)
        splits = {split: f"{split}.csv" for split in ("train", "search", "test")}
        self.settings = {
            "task": {**splits, "input": "text", "label": "category"},
            "model": {"provider": "openai", "name": "scripted", "base_url": url, "concurrency": 4},
            "search": {"seeds": ["ask.py"]},
            "sandbox": {"kind": "local"},
        }
        self.configure()

    def configure(self, **tables):
        for name, values in tables.items():
            self.settings.setdefault(name, {}).update(values)
        (self.root / "meta-harness.toml").write_text(tomli_w.dumps(self.settings))

    def write(self, name, body, preamble=""):
        (self.root / f"{name}.py").write_text(harness(body, preamble))

    def open(self, observer=None, **options):
        return Workspace(self.root, observer).open(**options)

    def evaluate(self, name, body=None, preamble=""):
        """Scores a harness in this process, writing it first if given. Returns its `result` row."""
        with self._evaluated(name, body, preamble) as run:
            return result_of(run, name)

    def run_trials(self, name, body=None, preamble=""):
        """The same without the result, which costs as much as the trials."""
        with self._evaluated(name, body, preamble):
            pass

    @contextmanager
    def _evaluated(self, name, body, preamble):
        if body is not None:
            self.write(name, body, preamble)
        with self.open() as run:
            run.loop.wait(run.evaluator.evaluate(run.results.resolve(f"{name}.py")))
            yield run

    def sql(self, query, *parameters):
        """Rows as tuples."""
        with Workspace(self.root).analysis() as analysis:
            return analysis.execute(query, parameters).fetchall()

    def command(self, *arguments):
        return [sys.executable, "-m", "meta_harness", "-C", str(self.root), *map(str, arguments)]

    def cli(self, *arguments, status=0, env=None):
        """Runs a command in a process of its own, which costs one to four seconds. Prefer `invoke`."""
        done = subprocess.run(
            self.command(*arguments), capture_output=True, text=True, env={**os.environ, **(env or {})}
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def invoke(self, *arguments, status=0, env=None):
        """Like `cli`, but in this process, which has done the imports. `search` needs `in_process`."""
        with patch.dict(os.environ, env or {}):
            done = CliRunner().invoke(cli, ["-C", str(self.root), *map(str, arguments)])
        error, found, stderr = done.exception, done.exit_code, done.stderr
        if isinstance(error, MetaHarnessError):
            found, stderr = error.exit_status, f"{stderr}Error: {error}\n"
        elif not isinstance(error, SystemExit | None):
            raise error
        assert found == status, done.stdout + stderr
        return subprocess.CompletedProcess(arguments, found, done.stdout, stderr)

    def json(self, *arguments):
        return json.loads(self.invoke(*arguments, "--json").stdout)


@pytest.fixture
def model():
    with ModelServer(reply=oracle) as server:
        yield server


@pytest.fixture
def folder(tmp_path, model):
    return Folder(tmp_path / "workspace", model.url)
