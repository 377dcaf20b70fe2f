"""Reads a folder in Harbor's format as a task."""

import hashlib
import json
import os
import re
import tomllib
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path

from pydantic import ValidationError

from meta_harness.core.text import counted
from meta_harness.core.validation import problems
from meta_harness.domains.terminal.files import included, require_inside
from meta_harness.domains.terminal.task import (
    COMPOSE_FILE,
    AgentSpec,
    Artifact,
    CollectCommand,
    EnvironmentSpec,
    Healthcheck,
    McpServer,
    Need,
    Task,
    TaskStep,
    VerifierSpec,
)
from meta_harness.domains.terminal.task_toml import (
    EnvironmentTable,
    HealthcheckTable,
    McpServerTable,
    StepTable,
    TaskTable,
)
from meta_harness.domains.terminal.unknown_keys import ignored_keys
from meta_harness.errors import InputError

MAX_TEXT_BYTES = 2**20
_CANARY = re.compile(r"(?=.*canary)(<!--.*-->|#.*)", re.IGNORECASE)
_IGNORED_NAMES = {".DS_Store", "__pycache__"}


def load_task(folder: Path) -> Task:
    """Reads and checks a task without running anything. Raises InputError, naming the file at fault."""
    try:
        return _load(folder.resolve())
    except OSError as error:
        raise InputError(f"Cannot read the task in {folder}: {error}.") from None


def _load(folder: Path) -> Task:
    config = read_config(require_inside(folder / "task.toml", folder))
    ignored = ignored_keys(config, folder / "task.toml")
    _check_links(config, folder)
    environment = _environment(
        config.environment, folder, folder / "environment", config.environment.docker_image
    )
    if config.steps:
        steps = tuple(_step(config, step, folder, folder / "steps" / step.name) for step in config.steps)
    else:
        steps = (_step(config, StepTable(name="only"), folder, folder),)
    containers = [environment, *(step.verifier.environment for step in steps if step.verifier.environment)]
    needs = [need for container in containers for need in container.needs]
    return Task(
        name=folder.name,
        folder=folder,
        digest=folder_digest(folder),
        environment=environment,
        steps=steps,
        reward_strategy=config.multi_step_reward_strategy,
        solution_env=config.solution.env,
        needs=tuple(dict.fromkeys(needs)),
        ignored_keys=ignored,
    )


def _check_links(config: TaskTable, folder: Path) -> None:
    """Those in a build context stay links, and need no check."""
    for name in ("Dockerfile", COMPOSE_FILE):
        require_inside(require_inside(folder / "environment", folder) / name, folder)
    for level in [folder, *(folder / "steps" / step.name for step in config.steps)]:
        for name in ("instruction.md", "trajectory.json", "workdir", "tests/Dockerfile"):
            require_inside(level / name, folder)
        for name in ("tests", "solution"):
            included(level / name, folder)


def _step(config: TaskTable, step: StepTable, folder: Path, step_folder: Path) -> TaskStep:
    solution = step_folder / "solution" if (step_folder / "solution").is_dir() else folder / "solution"
    earlier = (
        _conversation(step_folder / "trajectory.json") if step in config.steps[:1] or not config.steps else ""
    )
    return TaskStep(
        name=step.name if config.steps else None,
        instruction=earlier + read_instruction(step_folder / "instruction.md"),
        agent=AgentSpec(
            timeout_s=step.agent.timeout_sec or config.agent.timeout_sec,
            user=step.agent.user or config.agent.user,
            network=step.agent.policy or config.agent.policy or config.environment.baseline,
        ),
        verifier=_verifier(config, step, folder, step_folder),
        solution=solution if solution / "solve.sh" in included(solution, folder) else None,
        files=step_folder / "workdir" if config.steps and (step_folder / "workdir").is_dir() else None,
        healthcheck=_healthcheck(step.healthcheck),
        min_reward={"reward": step.min_reward}
        if isinstance(step.min_reward, float)
        else step.min_reward or {},
        artifacts=tuple(
            Artifact(entry.source, entry.exclude, entry.service)
            for entry in config.artifacts + step.artifacts
        ),
    )


def _verifier(config: TaskTable, step: StepTable, folder: Path, step_folder: Path) -> VerifierSpec:
    shared, own = config.verifier, step.verifier
    environment = (
        _verifier_environment(config, step, folder, step_folder)
        if (own.mode or shared.mode) == "separate"
        else None
    )
    tests: tuple[Path, ...] = ()
    if environment is None or environment.context == folder / "environment":
        tests = tuple(
            path for path in dict.fromkeys([folder / "tests", step_folder / "tests"]) if path.is_dir()
        )
        script = "test.bat" if config.environment.os == "windows" else "test.sh"
        if not any(path / script in included(path, folder) for path in tests):
            raise InputError(
                f"{step_folder / 'tests' / script} is missing. It must write /logs/verifier/reward.txt."
            )
    return VerifierSpec(
        tests=tests,
        timeout_s=own.timeout_sec if config.steps else shared.timeout_sec,
        user=own.user or shared.user,
        env=shared.env | own.env,
        network=own.policy
        or shared.policy
        or (environment.network if environment else config.environment.baseline),
        environment=environment,
        collect=tuple(
            CollectCommand(hook.command, hook.timeout_sec, hook.user, hook.service)
            for hook in shared.collect + own.collect
        ),
    )


def _verifier_environment(
    config: TaskTable, step: StepTable, folder: Path, step_folder: Path
) -> EnvironmentSpec:
    """The nearest image or Dockerfile meant for the verifier, or else a fresh copy of the agent's."""
    table = step.verifier.environment or config.verifier.environment or config.environment
    levels = [(step.verifier.environment, step_folder / "tests")] if config.steps else []
    for declared, context in [*levels, (config.verifier.environment, folder / "tests")]:
        if declared and declared.docker_image:
            return _environment(table, folder, context, declared.docker_image)
        if _has_build_file(context):
            return _environment(table, folder, context, None)
    return _environment(table, folder, folder / "environment", config.environment.docker_image)


def _has_build_file(context: Path) -> bool:
    return (context / "Dockerfile").is_file() or (context / COMPOSE_FILE).is_file()


def _environment(table: EnvironmentTable, folder: Path, context: Path, image: str | None) -> EnvironmentSpec:
    if not image and not _has_build_file(context):
        raise InputError(
            f"{context / 'Dockerfile'} is missing. Add it, or set docker_image under [environment]."
        )
    return EnvironmentSpec(
        context=context,
        image=image or None,
        upload_context=context.name == "environment"
        and not _has_build_file(context)
        and any(context.glob("*")),
        build_timeout_s=table.build_timeout_sec,
        cpus=table.cpus,
        memory_mb=table.memory_mb or table.memory,
        storage_mb=table.storage_mb or table.storage,
        workdir=table.workdir,
        env=table.env,
        network=table.baseline,
        healthcheck=_healthcheck(table.healthcheck),
        mcp_servers=tuple({server.name: _mcp_server(server) for server in table.mcp_servers}.values()),
        skills_dir=table.skills_dir,
        needs=tuple(_container_needs(table)),
        compose_root=folder if (context / COMPOSE_FILE).is_file() else None,
    )


def _mcp_server(table: McpServerTable) -> McpServer:
    if table.transport == "stdio":
        return McpServer(table.name, table.transport, command=(table.command or "", *table.args))
    return McpServer(table.name, table.transport, url=table.url, headers=table.headers)


def _healthcheck(table: HealthcheckTable | None) -> Healthcheck | None:
    if table is None:
        return None
    return Healthcheck(
        command=table.command,
        interval_s=table.interval_sec,
        timeout_s=table.timeout_sec,
        start_period_s=table.start_period_sec,
        start_interval_s=table.start_interval_sec,
        retries=table.retries,
    )


def _container_needs(table: EnvironmentTable) -> Iterator[Need]:
    if table.gpus:
        yield Need(
            "gpu",
            counted(table.gpus, "GPU")
            + (f" of type {' or '.join(table.gpu_types)}" if table.gpu_types else ""),
        )
    if table.tpu is not None:
        yield Need("tpu", "a TPU")
    if table.os == "windows":
        yield Need("windows", "a Windows container")


def read_config(file: Path) -> TaskTable:
    """Parses and validates `task.toml`."""
    try:
        return TaskTable.model_validate(tomllib.loads(read_text(file)))
    except ValidationError as error:
        raise InputError(f"{file}: {'; '.join(problems(error))}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid TOML: {error}.") from None


def read_instruction(file: Path) -> str:
    """The text, less the leading canary comments that mark benchmark data."""
    lines = dropwhile(lambda line: _CANARY.fullmatch(line.strip()), read_text(file).split("\n"))
    instruction = "\n".join(dropwhile(lambda line: not line.strip(), lines))
    if not instruction:
        raise InputError(f"{file} is empty. Write there what the agent should do.")
    return instruction


def _conversation(file: Path) -> str:
    """A trajectory for the agent to go on from, as text to put before its instruction. Empty without one."""
    if not file.is_file():
        return ""
    from meta_harness.inputs.atif.read import read_document

    _check_size(file)
    lines = []
    for step in read_document(file)[0].steps:
        lines.append(f"[{step.source}] {step.text}")
        for call in step.tool_calls or ():
            lines.append(f"[call] {call.function_name} {json.dumps(call.arguments, ensure_ascii=False)}")
        for result in step.observation.results if step.observation else ():
            content = result.get("content") or ""
            lines.append(
                f"[result] {content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)}"
            )
    return "\n".join(["Your conversation so far:", *lines, "", "The next message:", ""])


def _check_size(file: Path) -> None:
    if file.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{file} is larger than 1 MiB. Move data into environment/.")


def read_text(file: Path) -> str:
    if not file.is_file():
        raise InputError(
            f"{file} is missing. A task holds task.toml, instruction.md, environment/ and tests/test.sh."
        )
    _check_size(file)
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def folder_digest(folder: Path) -> str:
    """SHA-256 over names, contents, executable bits and link targets, wherever the folder lies."""
    digest = hashlib.sha256()
    for path in _entries(folder):
        if path.is_symlink():
            content = b"link " + os.fsencode(path.readlink())
        elif path.is_file():
            with path.open("rb") as stream:
                kind = b"program " if path.stat().st_mode & 0o100 else b"file "
                content = kind + hashlib.file_digest(stream, "sha256").hexdigest().encode()
        else:
            content = b"folder"
        digest.update(os.fsencode(path.relative_to(folder)) + b"\0" + content + b"\0")
    return digest.hexdigest()


def _entries(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        if parts[0] != ".git" and _IGNORED_NAMES.isdisjoint(parts):
            yield path
