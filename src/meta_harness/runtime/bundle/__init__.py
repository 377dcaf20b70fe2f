"""An app with its interpreter and packages, packed to run inside any Linux container.

That is how an agent which runs commands and opens files by itself works on a terminal task. The container
needs no Python and no network, and its own programs stay the ones that the agent's commands find.
"""

import asyncio
import json
import posixpath
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from meta_harness.core.config.model import ModelConfig
from meta_harness.core.config.task import AppConfig
from meta_harness.errors import InputError
from meta_harness.models.providers import provider_spec
from meta_harness.records import Outcome, SolveLimits, Tree, digest
from meta_harness.runtime import Runtime
from meta_harness.runtime.app import AppSession, import_roots
from meta_harness.runtime.bundle import gather, launch
from meta_harness.runtime.bundle.launch import APP, FIELD, HOME, RUNTIME
from meta_harness.runtime.cache import cached_folder
from meta_harness.runtime.environment import Environment
from meta_harness.runtime.execution import Host
from meta_harness.runtime.installed import environment_identity
from meta_harness.runtime.interpreter import Interpreter, output_of
from meta_harness.sandbox import Command, Sandbox, tunnel

LAUNCH = (f"{RUNTIME}/bin/python", "-S", f"{RUNTIME}/launch.py")
VARIABLES = {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
"""Few, since the agent's commands inherit them."""

_OLDEST = (3, 9)
_SHELLS = ("sh", "bash", "dash", "zsh", "env")
_SHEBANG = re.compile(rb"#!\s*(?:\S*/env\s+(?:-S\s+)?|\S*/)(python|node)[\d.]*\s")
_BY_SUFFIX = {".py": "python", ".js": "node", ".mjs": "node"}
_OPTION = re.compile(r"(?:--?[\w.-]+=)?")
_SITECUSTOMIZE = """\
import site, sys
sys.executable = sys._base_executable = {python!r}
for folder in {packages!r}:
    site.addsitedir(folder)
with open({roots!r}, encoding="utf-8") as roots:
    sys.path[:0] = roots.read().splitlines()
"""


@dataclass(frozen=True)
class Bundle:
    app: AppConfig
    runtime: Path
    """The interpreter, programs and packages, for `RUNTIME`. Candidates share it: mount it read-only."""
    files: Path
    """The candidate's own, for `HOME`."""
    command: tuple[str, ...]
    """With the container's paths, and its `{fields}` still to fill."""


def check_settings(app: AppConfig) -> None:
    """Raises InputError for what an app cannot have as the agent of a terminal task."""
    if app.prompt:
        raise InputError(
            "`[app] prompt` is one call of the model, which can do nothing in a task's container. Set "
            "`entry` or `command` to an agent, or remove [app] to improve the bundled agents."
        )
    if app.hosts:
        raise InputError(
            "`[app] hosts` has no effect on terminal tasks: the app runs in each task's container, under "
            "that task's network rules. Remove it."
        )
    for word in app.command:
        if "{instruction}" in word and not re.fullmatch(_OPTION.pattern + r"\{instruction\}", word):
            raise InputError(
                "In `[app] command`, {instruction} must be a whole argument, or follow `--option=`, so that "
                "no shell reads it as code. A script can read standard input or {instruction_file}."
            )


def fields_of(app: AppConfig) -> set[str]:
    """The `{fields}` that its command and its variables have."""
    return {name for text in (*app.command, *app.env.values()) for name in FIELD.findall(text)}


def takes_model(app: AppConfig) -> bool:
    return not fields_of(app).isdisjoint({"model", "model_name"})


def model_fields(model: ModelConfig) -> dict[str, str]:
    """`{model}` is spelt as LiteLLM and Harbor do, with the format that the model's endpoint speaks."""
    speaks = "openai" if model.provider == "local" else provider_spec(model.provider).sdk
    return {"model": f"{speaks}/{model.name}", "model_name": model.name}


def pack(runtime: Runtime, tree: Tree, folder: Path) -> Bundle:
    """Writes the candidate's files into the empty `folder`. Blocks while the rest is made, once a machine."""
    assert runtime.app
    check_settings(app := runtime.app)
    environment = runtime.environment(tree)
    assert environment.interpreter
    if environment.interpreter.version < _OLDEST:
        raise InputError("The agent of a terminal task needs Python 3.9 or later. Mend `[app] python`.")
    links = {name: f"links/{number}/node_modules" for number, name in enumerate(environment.links)}
    command, programs = _command(app, tree, environment)
    shared = _runtime_folder(runtime, environment, links, programs)
    tree.write(folder / "app")
    for name, path in links.items():
        if not (link := folder / "app" / name).exists():
            link.symlink_to(f"{RUNTIME}/{path}")
    roots = import_roots(tree, app.entry or "", environment)
    (folder / "roots").write_text("\n".join(posixpath.normpath(f"{APP}/{root}") for root in roots), "utf-8")
    return Bundle(app, shared, folder, command)


class BundleSession(AppSession):
    """Only packs the app. The domain runs it, in a container of its own."""

    async def __aenter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="meta-harness-")
        try:
            self.bundle = await asyncio.to_thread(pack, self._runtime, self._tree, Path(self._folder.name))
        except BaseException:
            self._folder.cleanup()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._folder.cleanup()

    async def load(self, host: Host) -> Outcome:
        return Outcome("ok", {"online": False})

    async def solve(
        self, query: Any, host: Host, seed: int = 0, limits: SolveLimits | None = None
    ) -> Outcome:
        return Outcome("error", error="This app runs only in a task's container. Try it on a task.")


def _command(app: AppConfig, tree: Tree, environment: Environment) -> tuple[tuple[str, ...], list[str]]:
    """The command in the container, and the programs to take along besides Python."""
    if app.entry:
        return (f"{RUNTIME}/bin/python", f"{RUNTIME}/launch.py", "--call", app.entry), []
    program, *given = environment.command
    arguments = [_in_app(word, tree) for word in given]
    script, head = None, b""
    if program.startswith("./"):
        path = posixpath.normpath(program)
        script, head = f"{APP}/{path}", tree.read(path)[:200] if path in tree.files else b""
    for name, modules in environment.links.items():
        if not script and (found := modules / ".bin" / posixpath.basename(program)).is_file():
            with found.open("rb") as file:
                script, head = f"{APP}/{name}/.bin/{found.name}", file.read(200)
    if script:
        line = _SHEBANG.match(head)
        if not (runner := line[1].decode() if line else _BY_SUFFIX.get(posixpath.splitext(script)[1])):
            return (script, *arguments), []
        program, arguments = runner, [script, *arguments]
    if (name := posixpath.basename(program)) in _SHELLS:
        return (name, *arguments), []
    if name == "python" and arguments[:1] in (["-m"], ["-c"]) and environment.can_fork:
        # Or a file of the task's could stand in for one of the app's modules.
        arguments.insert(0, "-P")
    is_there = name == "python" or name in _scripts(environment)
    return (f"{RUNTIME}/bin/{name}", *arguments), [] if is_there else [program]


def _in_app(word: str, tree: Tree) -> str:
    """The app starts in the task's folder, so an argument that names one of its files is made absolute."""
    option = re.split(r"(?<==)", word, maxsplit=1)[0] if re.match(r"--?[\w.-]+=", word) else ""
    path = posixpath.normpath(word.removeprefix(option) or ".")
    return f"{option}{APP}/{path}" if path in tree.files and not FIELD.search(word) else word


def _scripts(environment: Environment) -> dict[str, str]:
    """The text of each program that the app's packages install, less its first line."""
    folder = Path(environment.python[0]).parent
    written = (path for path in sorted(folder.iterdir()) if not path.is_symlink())
    return {path.name: path.read_text("utf-8").partition("\n")[2] for path in written}


def _runtime_folder(
    runtime: Runtime, environment: Environment, links: Mapping[str, str], programs: Sequence[str]
) -> Path:
    assert runtime.app
    assert environment.interpreter
    sandbox, python = runtime.sandbox, environment.interpreter
    folders = {site: f"packages/{number}" for number, site in enumerate(environment.sites)}
    packages = [f"{RUNTIME}/{path}" for path in (*folders.values(), "packages/app")]
    folders |= {str(environment.links[name]): path for name, path in links.items()}
    readable = [path.resolve() for path in environment.readable]
    own = {site for site in folders if sandbox.name == "local" or Path(site).resolve() in readable}
    job = {
        "mounted_at": RUNTIME,
        "folders": list(folders),
        "copies": {site: path for site, path in folders.items() if site not in own},
        "programs": programs,
        "path": environment.variables["PATH"],
        "sitecustomize": _SITECUSTOMIZE.format(python=LAUNCH[0], packages=packages, roots=f"{HOME}/roots"),
    }
    sources = {Path(str(module.__file__)) for module in (gather, launch, tunnel)}
    texts = {path.name: path.read_text("utf-8") for path in sorted(sources)}

    def build(target: Path) -> None:
        runtime.note_once("Packing the app's interpreter and packages for the tasks' containers.")
        target.chmod(0o755)
        for site in own:
            gather.place_folder(Path(site), target / folders[site])
        gather.place_folder(environment.packages[0], target / "packages/app", ["app.pth"])
        for name, text in _scripts(environment).items():
            gather.write(target / "bin" / name, f"#!{LAUNCH[0]}\n{text}")
        for name in ("launch.py", "tunnel.py"):
            gather.write(target / name, texts[name])
        _gather(sandbox, python, environment.readable, texts["gather.py"], job | {"target": str(target)})

    installed = environment_identity(runtime.app, runtime.owner)
    key = digest(job, texts, environment.python, python.version, installed, sandbox.image_id)
    return cached_folder(f"bundle-{key}", build)


def _gather(
    sandbox: Sandbox, python: Interpreter, readable: tuple[Path, ...], source: str, job: dict[str, Any]
) -> None:
    """Runs none of the app's code. So on this machine it needs no sandbox, and can make hard links."""
    argv = (python.executable, "-IBS", "-c", source, json.dumps(job))
    if sandbox.name == "local":
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True)
        printed, errors = done.stdout, done.stderr
    else:
        printed, errors = output_of(
            sandbox, Command(argv, readable=readable, writable=(Path(job["target"]),))
        )
    if not printed.endswith(b"done"):
        said = errors.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("ValueError: ")
        raise InputError(
            f"The app could not be packed for the tasks' containers: {said or 'the work was killed'}. "
            "`[app] command` must start Python, Node, a package's program or a compiled one."
        )
