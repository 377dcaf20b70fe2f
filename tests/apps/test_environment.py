"""What an app runs on, and its `check`. Packages come from wheels that are written here."""

import base64
import hashlib
import os
import re
import shutil
import subprocess
import sys
import textwrap
import threading
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from uv import find_uv_bin

from meta_harness.core.config.search import SandboxConfig
from meta_harness.core.config.task import AppConfig
from meta_harness.core.observer import Observer
from meta_harness.diagnosis import diagnose
from meta_harness.errors import InputError
from meta_harness.evaluation.project import Project
from meta_harness.proposer.tools.shell import _install_numpy
from meta_harness.records import Candidate, Tree
from meta_harness.runtime import Runtime
from meta_harness.runtime.check import run_check
from meta_harness.runtime.dependencies import Dependencies
from meta_harness.scaffold.app import NewApp
from meta_harness.store.layout import Layout
from tests.support.sessions import ScriptedHost

LOCAL = SandboxConfig(kind="local")
PROJECT = """
    [project]
    name = "my-bot"
    version = "4.2"
    dependencies = ["greeter"]
    scripts = {my-bot = "bot:main"}
    [dependency-groups]
    dev = ["tester"]
"""
BOT = """
    import importlib.metadata, importlib.util, json
    import greeter

    def run(_):
        has_tester = bool(importlib.util.find_spec("tester"))
        return [greeter.VERSION, importlib.metadata.version("my-bot"), has_tester]

    def main():
        print(json.dumps(run(None)))
"""
TESTER = """
import runpy
def main():
    runpy.run_path("tests/test_bot.py")
"""


def write_wheel(folder, name, version, source="", scripts=""):
    record = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"VERSION = {version!r}\n{source}",
        f"{record}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{record}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{record}/entry_points.txt": f"[console_scripts]\n{scripts}",
        f"{record}/RECORD": "",
    }
    files[f"{record}/RECORD"] = "".join(f"{path},,\n" for path in files)
    (folder / name).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / name / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    with open(folder / name / "index.html", "a") as page:
        file = Path(wheel.filename)
        page.write(f'<a href="{file.name}#sha256={hashlib.sha256(file.read_bytes()).hexdigest()}">{name}</a>')


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    """A private index that only pip's settings name. Its `requests` are the paths that were asked for."""
    folder, requests = tmp_path / "index", []
    write_wheel(folder, "greeter", "1.0")
    write_wheel(folder, "greeter", "2.0")
    write_wheel(folder, "tester", "1.0", TESTER, "tester = tester:main")

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            requests.append(self.path)
            if self.headers["Authorization"] == f"Basic {base64.b64encode(b'me:hunter2').decode()}":
                return super().send_head()
            return self.send_error(401)

        def log_message(self, *_):
            pass

    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.requests, server.url = requests, f"http://me:hunter2@127.0.0.1:{server.server_port}"
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def tree_of(files):
    written = {path: textwrap.dedent(text).lstrip("\n").encode() for path, text in files.items()}
    return Tree().changed(written, executable=[path for path in files if path.endswith(".sh")])


@pytest.fixture
def runtime(tmp_path):
    (tmp_path / "workspace").mkdir()
    (tmp_path / "bot").mkdir()

    def make(config=LOCAL, **settings):
        app = AppConfig(root="../bot", **({} if "command" in settings else {"entry": "bot:run"}) | settings)
        return Runtime(config, tmp_path / "workspace", (tmp_path,), 2, Observer(), app)

    return make


async def answer(runtime, files):
    task = {"has_labels": False, "columns": [], "structured": False}
    async with runtime.session(Candidate("app", tree_of(files)), task) as session:
        outcome = await session.load(ScriptedHost())
        if outcome.status == "ok":
            outcome = await session.solve("", ScriptedHost())
    assert outcome.status == "ok", outcome
    return outcome.output["answer"]


def uv(*arguments, cwd=None):
    subprocess.run([find_uv_bin(), "-q", *map(str, arguments)], cwd=cwd, check=True)


async def test_a_project_runs_and_is_checked_with_what_it_names(runtime, sandbox_config, index, tmp_path):
    files = {"pyproject.toml": PROJECT, "src/bot.py": BOT, "setup.py": "raise SystemExit('never run')"}
    assert await answer(runtime(sandbox_config), files) == ["2.0", "4.2", False]
    index.requests.clear()
    assert await answer(runtime(sandbox_config, command=["uv", "run", "my-bot"]), files) == [
        "2.0",
        "4.2",
        False,
    ]
    assert not index.requests
    built = [path for path in (tmp_path / "cache/meta-harness").rglob("*") if path.is_file()]
    assert any(path.name.startswith("greeter.") and path.suffix == ".pyc" for path in built)
    assert not [path for path in built if b"hunter2" in path.read_bytes()]

    checked = runtime(sandbox_config, check=["tester"], env={"MINE": "$OPENAI_API_KEY"})
    test = "import os, bot\nopen('new', 'w')\nassert os.environ['MINE'] and bot.run('')[0] == '2.0', 'Wrong!'"
    assert await run_check(checked, tree_of(files | {"tests/test_bot.py": test})) is None
    broken = {"tests/test_bot.py": test, "src/bot.py": "print('x' * 99_999)\nrun = lambda _: '0'"}
    failure = await run_check(checked, tree_of(files | broken))
    assert failure.endswith("AssertionError: Wrong!\nIt ended with status 1.") and len(failure) < 5000


async def test_a_failed_check_does_not_show_a_secret_of_this_machine(runtime, monkeypatch):
    monkeypatch.setenv("ORDERS_PASSWORD", "hunter2-of-orders")
    checked = runtime(check=["sh", "-c", 'echo "$DSN"; exit 1'], env={"DSN": "me:$ORDERS_PASSWORD"})
    assert await run_check(checked, tree_of({"bot.py": ""})) == "me:[redacted]\nIt ended with status 1."


async def test_a_check_reaches_no_model_and_has_a_time_limit(runtime):
    test = """
        import os, time, urllib.request as web
        try:
            headers = {"x-api-key": os.environ["ANTHROPIC_API_KEY"]}
            web.urlopen(web.Request(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", b"{}", headers))
        except web.HTTPError as error:
            print(error.read())
    """
    tree = tree_of({"tests/call.py": textwrap.dedent(test) + "exit(3)"})
    assert "No model answers" in await run_check(runtime(check=["python", "tests/call.py"]), tree)
    hasty = LOCAL.model_copy(update={"timeout_s": 0.2})
    assert "stopped after 0.2 s" in await run_check(runtime(hasty, check=["sleep", "60"]), tree)
    assert "status 127" in await run_check(runtime(check=["./deleted.sh"]), tree)
    with pytest.raises(InputError, match="`no-such-tool`, which was not found"):
        await run_check(runtime(check=["no-such-tool"]), tree)


@pytest.mark.parametrize("kind", ["uv.lock", "pylock.toml", "poetry.lock", "requirements.txt"])
async def test_a_lock_holds_the_older_version(runtime, index, tmp_path, kind):
    files, folder = {"pyproject.toml": PROJECT, "bot.py": BOT}, tmp_path / "bot"
    if kind == "poetry.lock":
        files["pyproject.toml"] = """
            [tool.poetry]
            name = "my-bot"
            version = "4.2"
            dependencies = {python = "^3.9", greeter = ">=1", absent = {version = "^1", python = "<3.9"}}
        """
        files[kind] = '[[package]]\nname = "greeter"\nversion = "1.0"'
    elif kind == "requirements.txt":
        files |= {
            kind: "-e .  # The app\n-r requirements/pins.txt",
            "requirements/pins.txt": "greeter\\\n==1.0",
        }
    else:
        (folder / "pyproject.toml").write_text(textwrap.dedent(PROJECT))
        uv("lock", "-P", "greeter==1.0", "--default-index", index.url, "-p", sys.executable, cwd=folder)
        uv("export", "--frozen", "--no-dev", "-o", "pylock.toml", cwd=folder)
        files[kind] = (folder / kind).read_text()
    assert await answer(runtime(), files) == ["1.0", "4.2", False]


def test_a_uv_workspace_is_installed_for_another_python(index, tmp_path):
    files = {
        "pyproject.toml": "tool.uv.workspace.members = ['api']",
        "api/pyproject.toml": PROJECT,
        "api/src/bot.py": BOT,
    }
    for path in (tree := tree_of(files)).files:
        (tmp_path / "bot" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "bot" / path).write_bytes(tree.read(path))
    uv("lock", "--default-index", index.url, "-p", sys.executable, cwd=tmp_path / "bot")
    lock = re.sub(
        "requires-python = .*", 'requires-python = ">=3.20"', (tmp_path / "bot/uv.lock").read_text()
    )
    dependencies = Dependencies(AppConfig(entry="bot:run"), tree_of(files | {"uv.lock": lock}), testing=False)
    dependencies.read()
    dependencies.install(tmp_path / "target", ["--python", sys.executable, "--python-version", "3.20"], "")
    assert [path.name for path in tmp_path.glob("target/*.py")] == ["greeter.py"]
    assert "api/src" in dependencies.roots and list(dependencies.metadata()) == ["my-bot"]


async def test_a_workspace_keeps_its_versions_when_the_cache_is_lost(runtime, tmp_path):
    files = {"pyproject.toml": PROJECT, "bot.py": BOT}
    Layout(tmp_path / "workspace").ensure()
    assert (await answer(runtime(), files))[0] == "2.0"
    shutil.rmtree(tmp_path / "cache")
    write_wheel(tmp_path / "index", "greeter", "3.0")
    other = Runtime(LOCAL, tmp_path / "other", (), 1, Observer(), runtime().app)
    assert [(await answer(each, files))[0] for each in (other, runtime())] == ["3.0", "2.0"]


async def test_every_index_of_pip_is_asked(runtime, tmp_path, monkeypatch):
    write_wheel(tmp_path / "extra", "greeter", "0.1")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{(tmp_path / 'extra').as_uri()} file:///absent")
    files = {"pyproject.toml": PROJECT, "bot.py": BOT, "requirements.txt": "greeter==1.0"}
    assert (await answer(runtime(), files))[0] == "1.0"


@pytest.mark.parametrize(
    ("pythons", "sandbox"),
    [(">=3.9", None), (">=3.12.2", {"image": "python:3.12-slim"}), ("<3.11", {"kind": "local"})],
)
def test_init_names_a_sandbox_with_the_apps_python(app, pythons, sandbox):
    app.edit({"pyproject.toml": f"project.requires-python = '{pythons}'"})
    table, _ = NewApp.of(app.root, (), app=app.app, entry="bot.triage:classify").table(app.root)
    assert tomllib.loads(table).get("sandbox") == sandbox


def test_sessions_that_start_together_install_once(runtime, index):
    tree = tree_of({"requirements.txt": "greeter", "bot.py": ""})
    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(lambda _: runtime().environment(tree).packages, range(3)))) == 1
    assert index.requests.count("/greeter/") == 1


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"requirements.txt": "greeter==9"}, r"(?s)could not be installed from requirements.txt.*greeter==9"),
        ({"requirements.txt": "-r more.txt", "more.txt": "greeter"}, "no proposal may change it"),
        ({"requirements.txt": "-e ../library"}, "no project among its files"),
        ({"pyproject.toml": "[project"}, "not valid TOML"),
        ({"pyproject.toml": "[project]\ndependencies = 5"}, "not as their format has it"),
        ({"pyproject.toml": "[project]\nrequires-python = '>=3.29'"}, "uv python install 3.29"),
    ],
)
def test_what_cannot_be_installed_is_an_input_error(runtime, tmp_path, files, message):
    with pytest.raises(InputError, match=message) as raised:
        runtime().environment(tree_of(files | {"bot.py": ""}))
    assert "hunter2" not in str(raised.value)
    assert not [path for path in tmp_path.glob("cache/meta-harness/*/*") if path.is_dir()]


@pytest.mark.parametrize(
    "files",
    [
        {"setup.py": "NEEDS = ['a>=1.2,<2']\nsetup(name='x', version=read(), install_requires=NEEDS)"},
        {"setup.cfg": "[options]\ninstall_requires =\n  a>=1.2,<2"},
        {"pyproject.toml": "[tool.poetry.dependencies]\na = '^1.2'"},
        {
            "api/bot.py": "",
            "api/requirements.txt": "../lib",
            "lib/pyproject.toml": "project.dependencies=['a~=1.2']",
        },
    ],
)
def test_an_image_that_has_the_dependencies_needs_no_install(files):
    dependencies = Dependencies(AppConfig(entry="bot:run"), tree_of({"x.py": "", **files}), testing=False)
    dependencies.read()
    assert [dependencies.are_among({"a": version}, {}) for version in ("1.1", "1.9", "2.0")] == [
        False,
        True,
        False,
    ]


def make_venv(folder, index, python=sys.executable):
    uv("venv", "-p", python, folder)
    uv("pip", "install", "-p", folder, "--default-index", index.url, "greeter==1.0")
    return next(folder.glob("lib/*/site-packages"))


async def test_a_named_interpreter_gives_its_packages_and_no_more(runtime, sandbox_config, index, tmp_path):
    root, library = tmp_path / "bot", tmp_path / "library"
    site = make_venv(root / ".venv", index)
    secrets = [root / ".env", root / ".venv/bin/activate", library / ".env", library / "shared/.env"]
    old = [site / "bot.py", root / "libs/core/core.py", root / "libs/core/deleted.py"]
    for path in (*secrets, *old, library / "shared/__init__.py"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("WHERE = 'on disk'")
    (site / "editable.pth").write_text(f"{root / 'libs/core'}\n{library}\n")
    source = f"""
        import importlib.util, os, core, greeter, shared

        def can_read(path):
            try:
                return bool(open(path).read())
            except OSError:
                return False

        def run(_):
            paths = [*{list(map(str, secrets))}, os.path.dirname(shared.__file__) + "/.env"]
            found = bool(importlib.util.find_spec("deleted"))
            return [greeter.VERSION, core.WHERE, shared.WHERE, found, *filter(can_read, paths)]
    """
    files = {"bot.py": source, "libs/core/core.py": "WHERE = 'candidate'"}
    named = runtime(sandbox_config, python="../bot/.venv/bin/python")
    if sandbox_config.kind == "docker" and sys.version_info[:2] != (3, 11):
        with pytest.raises(InputError, match="the image's Python is"):
            await answer(named, files)
        return
    assert await answer(named, files) == ["1.0", "candidate", "on disk", False]
    files["run.py"] = "import bot, json; print(json.dumps(bot.run('')))"
    command = runtime(sandbox_config, command=[".venv/bin/python", "run.py"])
    assert await answer(command, files) == ["1.0", "candidate", "on disk", False]


def test_results_belong_to_a_named_interpreters_packages(app, index):
    make_venv(app.app / ".venv", index)
    app.configure(app={**app.settings["app"], "python": "../bot/.venv"}, sandbox={"kind": "auto"})

    def scored():
        with Project(app.root).analysis() as analysis:
            return analysis.named("result", candidate="baseline")

    app.baseline()
    before = scored()
    found = {finding.subject: finding.text for finding in diagnose(app.root)}
    assert found["sandbox"].endswith("the app runs on an interpreter of this machine")
    assert found["app"].endswith(f"with the packages of {app.app}/.venv/bin/python")
    uv("pip", "install", "-p", app.app / ".venv", "--default-index", index.url, "greeter==2.0")
    assert scored() != before
    uv("pip", "install", "-p", app.app / ".venv", "--default-index", index.url, "greeter==1.0")
    assert scored() == before


async def test_a_script_finds_node_and_its_modules_and_cannot_change_them(runtime, tmp_path, missing):
    if not shutil.which("node"):
        missing("Node is not installed")
    files = {
        "package.json": '{"dependencies": {"greeter": "1"}}',
        "run.sh": "#!/bin/sh\nexec node run.js",
        "run.js": """
            let written = true
            try { require("fs").writeFileSync("node_modules/new.js", "") } catch { written = false }
            console.log(JSON.stringify([require("greeter"), written]))
        """,
    }
    node = runtime(SandboxConfig(), command=["./run.sh"])
    with pytest.raises(InputError, match="npm ci"):
        await answer(node, files)
    (tmp_path / "bot/node_modules").mkdir()
    (tmp_path / "bot/package.json").write_text(files["package.json"])
    (tmp_path / "bot/node_modules/greeter.js").write_text("module.exports = 'hello'")
    assert await answer(node, files) == ["hello", False]


def test_the_proposers_numpy_comes_from_pips_index(index, tmp_path):
    write_wheel(tmp_path / "index", "numpy", "9.0")
    folder = _install_numpy.__wrapped__("3.12.0", "x86_64-manylinux_2_28")
    assert "VERSION = '9.0'" in (folder / "numpy.py").read_text()
