"""What of a user's repository becomes the baseline, and what never does."""

import csv
import gzip
import io
import json
import os
import random
import sqlite3
import string
import subprocess
import zipfile

import polars as pl
import pytest

from meta_harness.core.config.task import AppConfig
from meta_harness.errors import InputError
from meta_harness.inputs import app as inputs
from meta_harness.inputs.app import read_app
from meta_harness.inputs.app_files import is_editable
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.records import Sample

APP = AppConfig(root="../app", entry="main:run")
NOISE = "".join(random.Random(0).choices(string.ascii_letters + string.digits, k=64))


def write(root, files):
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content if isinstance(content, bytes) else content.encode())


def git(root, *arguments):
    settings = ["-c", "user.name=T", "-c", "user.email=t@example.com", "-c", "protocol.file.allow=always"]
    subprocess.run(["git", *settings, "-C", root, *arguments], check=True, capture_output=True)


def commit(root):
    for arguments in (["init"], ["add", "-A"], ["commit", "-m", "All"]):
        git(root, *arguments)


def state(root):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in root.rglob("*")}


@pytest.fixture
def root(tmp_path):
    write(tmp_path / "app", {"main.py": "def run(text): ..."})
    return tmp_path / "app"


def read(root, datasets=(), ref=None, **settings):
    app = APP.model_copy(update={"root": str(root), **settings})
    return read_app(app, root.parent / "workspace", (), datasets, ref)


@pytest.mark.parametrize("is_repository", [True, False])
def test_ignored_files_secrets_and_environments_stay_out(root, is_repository):
    kept = {
        ".gitignore": "*.log\n!keep.log\n/out/\n[\n",
        "keep.log": "",
        "bot/.gitignore": "local.py\n!own.log\n",
        "bot/own.log": "",
        "bot/out/view.py": "",
        "bot/credentials.py": "KEY = os.environ['OPENAI_API_KEY']",
        "bot/secrets/__init__.py": "",
        "bot/tokenizer.json": "{}",
        "README.md": f"OPENAI_API_KEY=sk-{'x' * 48}, or sk-your-key-goes-right-here-in-this-place-ok",
        "bot/pem.py": 'HEAD = "-----BEGIN PRIVATE KEY-----"',
        "bot/style.css": f".task-{NOISE} {{}}",
    }
    secret = (
        ".env .env.production bot/prod.env .streamlit/secrets.toml deploy/credentials.json server.key .npmrc "
        "secrets/database openai_api_key.txt .aws/config a.log out/a.py bot/local.py bot/deep/local.py "
        "env/pyvenv.cfg env/lib/a.py node_modules/a/index.js bot/__pycache__/a.pyc big/a.bin "
        "tuning/meta-harness.toml tuning/store/a"
    )
    write(root, kept | dict.fromkeys(secret.split(), "hush"))
    write(root, {"bot/config.py": f'\nKEY = "sk-proj-{NOISE}"'})
    write(root, {"gcp.json": json.dumps({"key": f"-----BEGIN PRIVATE KEY-----\n{NOISE}"})})
    write(root.parent, {"outside.txt": "hush"})
    for link, target in {
        "a.txt": ".env",
        "b.txt": "../outside.txt",
        "c": ".",
        "d.py": "bot/config.py",
    }.items():
        (root / link).symlink_to(target)
    os.mkfifo(root / "pipe")
    if is_repository:
        commit(root)

    found = read(root, exclude=("big/",))

    assert set(found.tree.files) == {"main.py", *kept}
    said = "\n".join(found.notes)
    assert "bot/config.py is left out of the app, because line 2 holds a key" in said
    assert "ignored by git: a.log" in said and NOISE not in said
    if is_repository:
        assert read(root, ref="HEAD", exclude=("big/",)).tree == found.tree


def test_a_subfolder_with_a_submodule_and_links_is_read_and_never_written(tmp_path):
    top, library, root = tmp_path / "top", tmp_path / "library", tmp_path / "top" / "my bot"
    write(library, {"lib.py": "one", ".gitignore": "*.tmp"})
    commit(library)
    write(top, {".gitignore": "*.gen", "other.py": "", "my bot/é.py": "old", "my bot/p/a.txt": "prompt"})
    write(root, {"run.sh": "", "gone.py": "", "forced.gen": ""})
    (root / "run.sh").chmod(0o755)
    (root / "linked").symlink_to("p")
    commit(top)
    git(top, "add", "-f", "my bot/forced.gen")
    git(top, "submodule", "add", library, "my bot/library")
    commit(top)
    committed = read(root).tree
    write(
        root, {"é.py": "new", "untracked.py": "", "a.gen": "", "library/a.tmp": "", "library/lib.py": "two"}
    )
    (root / "gone.py").unlink()
    before = state(top)

    tree = read(root).tree

    assert read(root, ref="HEAD").tree == committed
    assert tree.differences(committed) == ["gone.py", "library/lib.py", "untracked.py", "é.py"]
    assert tree.read("linked/a.txt") == b"prompt" and tree.files["run.sh"].executable
    assert "forced.gen" in tree.files and "other.py" not in tree.files
    assert state(top) == before
    with pytest.raises(InputError, match="`--all` is no commit"):
        read(root, ref="--all")


def test_a_folder_that_an_outer_repository_ignores_is_a_plain_one(root):
    write(root.parent, {".gitignore": "*\n!.gitignore"})
    commit(root.parent)
    assert list(read(root).tree.files) == ["main.py"]


def test_a_workspace_in_the_app_is_left_out(root):
    write(root, dict.fromkeys(["meta-harness.toml", "store/a", "view/a", "catalog.duckdb", "rows.csv"], ""))
    found = read_app(AppConfig(entry="main:run"), root, [root, root / "rows.csv"], ())
    assert list(found.tree.files) == ["main.py"]


def test_a_terminal_task_in_no_split_is_left_out(root):
    task = ["tasks/spare/task.toml", "tasks/spare/instruction.md", "tasks/spare/tests/test.sh"]
    write(root, dict.fromkeys([*task, "settings/task.toml"], ""))
    found = read(root)
    assert sorted(found.tree.files) == ["main.py", "settings/task.toml"] and "tasks/spare/" in found.notes[0]


def dataset(rows, structured=False):
    samples = [Sample(str(n), "main", "test", text, label, (label,)) for n, (text, label) in enumerate(rows)]
    return [Dataset("main", {"train": [], "test": samples}, (), False, (), ("text",), structured)]


def as_csv(rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "text", ['My "parcel" number {} is late,\nand I want it', "我的第{}个包裹还没有送到"]
)
def test_copies_of_the_scored_rows_are_found_in_any_format(root, text):
    rows = [(text.format(n * 37), ("Refund", "Trace")[n % 2]) for n in range(30)]
    pl.DataFrame(rows, orient="row").write_parquet(root / "rows.parquet")
    with zipfile.ZipFile(root / "rows.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("strings.xml", as_csv(rows).encode("ascii", "xmlcharrefreplace"))
    copies = {
        "rows.csv": as_csv(rows),
        "excel.txt": as_csv(rows).encode("utf-16"),
        "legacy.csv": as_csv(rows).encode("gb18030"),
        "rows.csv.gz": gzip.compress(as_csv(rows).encode()),
        "few.json": json.dumps(rows[:4], indent=2),
        "numbered.csv": as_csv((text, len(label)) for text, label in rows),
        "cases.py": f"CASES = {rows!r}",
    }
    kept = {"prompt.md": as_csv(rows[:4]), "labels.json": '["Refund", "Trace"]', "broken.gz": b"\x1f\x8b!"}
    write(root, copies | kept)

    found = read(root, dataset(rows))

    assert set(found.tree.files) == {"main.py", *kept}
    assert "prompt.md holds 4 rows of the search or test split" in "\n".join(found.notes)


def test_the_records_that_an_app_looks_up_are_no_copy(root):
    orders = [{"order": 1000 + n, "customer": f"Customer Number{n}"} for n in range(30)]
    rows = [(json.dumps(order), ("yes", "no")[n % 2]) for n, order in enumerate(orders)]
    lock = "\n".join(f"yesno{order['order']}ab" for order in orders)
    answers = [order | {"verdict": label} for order, (_, label) in zip(orders, rows, strict=True)]
    write(root, {"orders.json": json.dumps(orders), "uv.lock": lock, "answers.json": json.dumps(answers)})
    assert set(read(root, dataset(rows, True)).tree.files) == {"main.py", "orders.json", "uv.lock"}
    short = [(str(order["order"]), label) for order, (_, label) in zip(orders, rows, strict=True)]
    assert set(read(root, dataset(short)).tree.files) == {"main.py", "orders.json", "uv.lock"}


def test_a_prompt_is_one_file(root):
    write(root, {"prompts/a.txt": "Say it", ".gitignore": "prompts"})
    assert list(read(root, entry=None, prompt="./prompts/a.txt").tree.files) == ["prompts/a.txt"]
    with pytest.raises(InputError, match=r"b\.txt is not a file"):
        read(root, entry=None, prompt="b.txt")


def test_too_large_an_app_is_told_what_to_exclude(root, monkeypatch):
    write(root, {"weights.bin": "x" * 500, "a/b/1": "", "a/b/2": ""})
    monkeypatch.setattr(inputs, "MAX_TREE_BYTES", 400)
    with pytest.raises(InputError, match=r"parts: weights.bin \(500 bytes\).*`exclude`"):
        read(root)
    monkeypatch.setattr(inputs, "MAX_TREE_FILES", 3)
    with pytest.raises(InputError, match=r"parts: a/b/ \(2 files\)"):
        read(root)
    assert len(read(root, exclude=("*.bin",)).tree.files) == 3


def test_what_is_editable():
    yes = "main.py src/bot/a.ts prompts/system bot/prompts/a.json bot/system.md agents.yaml bot/new.j2"
    no = (
        "tests/a.py test_a.py a.test.ts conftest.py README.md docs/a.md data/help.txt orders.json rows.csv "
        ".github/ci.yml .gitignore"
    )
    never = "pyproject.toml uv.lock setup.py requirements-dev.txt requirements/a.txt package.json .env a/.env"
    everything = APP.model_copy(update={"editable": ("**",)})
    assert [path for path in f"{yes} {no} {never}".split() if is_editable(APP, path)] == yes.split()
    assert [path for path in f"{no} {never}".split() if is_editable(everything, path)] == no.split()
    some = APP.model_copy(update={"editable": ("bot/**", "!bot/client.py")})
    assert [is_editable(some, path) for path in ("bot/a/b.py", "bot/client.py", "a.py")] == [
        True,
        False,
        False,
    ]


def test_a_database_stays_out_if_it_has_the_labels_and_not_for_its_records_alone(root):
    rows = [(700 + n, n + 0.25, f"leave it at door {n}", ("hold", "approve")[n % 2]) for n in range(8)]
    samples = [
        Sample(str(row), "default", "test", json.dumps(list(map(str, row[:3]))), row[3], row[3:])
        for row in rows
    ]
    for name, columns in (("past.db", "id, amount, note, decision"), ("orders.db", "id, amount, note")):
        database, width = sqlite3.connect(root / name, isolation_level=None), columns.count(",") + 1
        database.executescript(f"pragma journal_mode = wal; create table orders ({columns})")
        database.executemany(
            f"insert into orders values ({','.join('?' * width)})", [r[:width] for r in rows]
        )
        database.close()
    (root / "cut.db").write_bytes((root / "past.db").read_bytes()[:200])
    dataset = Dataset("default", {"test": samples}, (), False, (), structured=True)
    assert set(read(root, [dataset]).tree.files) == {"main.py", "orders.db", "cut.db"}
