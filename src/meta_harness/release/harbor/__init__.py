"""Writes a candidate of the terminal domain as a package that `harbor run --agent` accepts.

The other modules here are copied into that package, and run beside Harbor. Nothing else imports them.
"""

import json
import shlex
import shutil
import sys
import tarfile
from pathlib import Path
from typing import Any, Final

from meta_harness.analysis.lookup import require_accepted
from meta_harness.core.config.model import ModelConfig
from meta_harness.core.observer import Observer
from meta_harness.core.resources import resource
from meta_harness.errors import InputError
from meta_harness.evaluation.project import Project
from meta_harness.models.endpoint import base_url_of, key_variable
from meta_harness.records import Tree
from meta_harness.release.export import (
    ORJSON,
    SDKS,
    describe_model,
    stored_candidate,
    write_harness,
    write_runtime,
)
from meta_harness.runtime import Runtime
from meta_harness.runtime.bundle import LAUNCH, VARIABLES, fields_of, model_fields, pack, takes_model
from meta_harness.runtime.bundle.launch import HOME
from meta_harness.store.files import new_output

_BESIDE_HARNESS = ("shell.py", "shell.sh", "tools.py")
_RUNTIME = (
    "core/excerpt.py",
    "inputs/atif/write.py",
    *(f"domains/terminal/{name}.py" for name in ("task", "task_tools", "mcp_client", "environment/__init__")),
)
_DIRECT: Final = ("anthropic", "openai")
"""The providers that `harbor run --model` may name, and that an app's own client can call."""


def export_for_harbor(project: Project, name: str, out: Path, observer: Observer) -> list[str]:
    """`out` appears whole or not at all, and holds no key and no task. Returns what to tell the user."""
    config = project.config
    if config.task.domain != "terminal":
        raise InputError('Harbor runs terminal tasks, and [task] domain is not "terminal".')
    if "." in out.name or ":" in out.name or out.name in ("", "harbor", *sys.stdlib_module_names):
        raise InputError(
            f"Harbor imports the folder by its name, which cannot be {out.name!r}. Try `winner`."
        )
    row, tree, used = stored_candidate(project, name)
    require_accepted(row)
    about = {"name": name, "version": tree.version, "model": model_fields(config.model)["model"]}
    with new_output(out) as draft:
        draft.mkdir()
        if config.app:
            settings, notes = _write_app(draft, project, tree, observer)
        else:
            settings, notes = _write_harness(draft, project, name, tree)
        (draft / "agent.json").write_text(json.dumps(about | settings, indent=2) + "\n")
    if not config.app:
        notes.append(f"Harbor's environment needs the packages in {out / 'requirements.txt'}.")
    if set(used) - {"tool"}:
        notes.append("It searches a corpus or embeds, so Harbor's environment needs meta-harness too.")
    parent, agent = shlex.quote(str(out.resolve().parent)), shlex.quote(f"{out.name}:Agent")
    return [
        f"Wrote {name} to {out}. Try: PYTHONPATH={parent} harbor run --agent {agent} --path TASKS",
        *notes,
    ]


def _write_harness(folder: Path, project: Project, name: str, tree: Tree) -> tuple[dict[str, Any], list[str]]:
    if not write_harness(folder, project, project, name, tree)[0]:
        (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in (*SDKS.values(), ORJSON)))
    (folder / "predict.py").unlink()
    _copy(folder, {"harness_agent.py": "__init__.py", **{name: name for name in _BESIDE_HARNESS}})
    write_runtime(folder, _RUNTIME)
    config = project.config
    others = {
        provider: describe_model(ModelConfig(provider=provider, name="-", max_tokens=config.model.max_tokens))
        for provider in _DIRECT
    }
    settings = config.terminal.model_dump(
        include={"command_timeout_s", "max_requests", "host_variables", "waive"}
    )
    notes = ["The local model is not exported: give Harbor `--model`."] * (config.model.provider == "local")
    return settings | {"providers": others}, notes


def _owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    return entry


def _write_app(
    folder: Path, project: Project, tree: Tree, observer: Observer
) -> tuple[dict[str, Any], list[str]]:
    config = project.config
    assert config.app
    runtime = Runtime(config.sandbox, project.root, project.hidden(), 1, observer, config.app)
    (folder / "files").mkdir()
    bundle = pack(runtime, tree, folder / "files")
    with tarfile.open(folder / "runtime.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(bundle.runtime, "runtime", filter=_owned_by_root)
    _copy(folder, {"app_agent.py": "__init__.py"})
    models = list(config.all_models().values())
    defaults = [ModelConfig(provider=provider, name="-") for provider in _DIRECT]
    # The first model of each provider wins, since a client has one address for it.
    endpoints = {
        model.provider: {
            "url": base_url_of(model.model_dump()),
            "key": key_variable(model.provider, model.base_url, model.api_key_env),
            "is_used": model in models,
        }
        for model in reversed([*models, *defaults])
        if model.provider in _DIRECT
    }
    settings = {"home": HOME, "launch": LAUNCH, "command": bundle.command, "endpoints": endpoints}
    uses = {"takes_model": takes_model(config.app), "takes_mcp": "mcp_config" in fields_of(config.app)}
    return settings | uses | {"env": VARIABLES | config.app.env}, _differences(models, uses["takes_model"])


def _differences(models: list[ModelConfig], is_told_model: bool) -> list[str]:
    """What the gateway did for the app, and nothing does under Harbor."""
    notes = ["Under Harbor the app calls its provider from inside the container, with your key."]
    if any(model.provider not in _DIRECT for model in models):
        notes.append("Its client cannot call this workspace's provider: give Harbor `--model`.")
    if any(model.aliases for model in models) and not is_told_model:
        notes.append("`aliases` do not apply there: it asks for the model that its own files name.")
    if any(model.settings or model.headers or model.query for model in models):
        notes.append("The model's `settings`, `headers` and `query` do not apply there.")
    if any(host in (model.base_url or "") for model in models for host in ("//localhost", "//127.")):
        notes.append("No container reaches this machine's loopback. Give Harbor `--ae OPENAI_BASE_URL=…`.")
    return notes


def _copy(folder: Path, names: dict[str, str]) -> None:
    for source, target in names.items():
        shutil.copyfile(resource("release", "harbor", source), folder / target)
