"""Loads a task folder in Harbor's format."""

from collections.abc import Iterator
from pathlib import Path

from meta_harness.domains.terminal.task.folder import (
    folder_digest,
    read_config,
    read_instruction,
    refuse_escaping_links,
)
from meta_harness.domains.terminal.task.keys import ignored_keys
from meta_harness.domains.terminal.task.records import (
    AgentSpec,
    Artifact,
    CollectCommand,
    EnvironmentSpec,
    Healthcheck,
    Need,
    Task,
    TaskStep,
    VerifierSpec,
)
from meta_harness.domains.terminal.task.tables import (
    MAIN_SERVICE,
    EnvironmentTable,
    HealthcheckTable,
    StepTable,
    TaskTable,
)
from meta_harness.errors import InputError

_COMPOSE_FILE = "docker-compose.yaml"


def load_task(folder: Path) -> Task:
    """Reads and checks a task without running anything. Raises InputError, naming the file at fault."""
    try:
        return _load(folder.resolve())
    except OSError as error:
        raise InputError(f"Cannot read the task in {folder}: {error}.") from None


def _load(folder: Path) -> Task:
    refuse_escaping_links(folder)
    config = read_config(folder / "task.toml")
    ignored = ignored_keys(config, folder / "task.toml")
    environment = _environment(config.environment, folder / "environment", config.environment.docker_image)
    if config.steps:
        steps = tuple(_step(config, step, folder, folder / "steps" / step.name) for step in config.steps)
    else:
        steps = (_step(config, StepTable(name="only"), folder, folder),)
    containers = [environment, *(step.verifier.environment for step in steps if step.verifier.environment)]
    needs = [*(need for container in containers for need in container.needs), *_task_needs(config, folder)]
    return Task(
        name=folder.name,
        folder=folder,
        digest=folder_digest(folder),
        environment=environment,
        steps=steps,
        reward_strategy=config.multi_step_reward_strategy,
        solution_env=config.solution.env,
        needs=tuple(dict.fromkeys(needs)),
        metadata=config.metadata,
        ignored_keys=ignored,
    )


def _step(config: TaskTable, step: StepTable, folder: Path, home: Path) -> TaskStep:
    solution = home / "solution" if (home / "solution").is_dir() else folder / "solution"
    return TaskStep(
        name=step.name if config.steps else None,
        instruction=read_instruction(home / "instruction.md"),
        agent=AgentSpec(
            timeout_s=step.agent.timeout_sec or config.agent.timeout_sec,
            user=step.agent.user or config.agent.user,
            network=step.agent.policy or config.agent.policy or config.environment.baseline,
        ),
        verifier=_verifier(config, step, folder, home),
        solution=solution if (solution / "solve.sh").is_file() else None,
        files=home / "workdir" if config.steps and (home / "workdir").is_dir() else None,
        healthcheck=_healthcheck(step.healthcheck),
        min_reward={"reward": step.min_reward}
        if isinstance(step.min_reward, float)
        else step.min_reward or {},
        artifacts=tuple(Artifact(entry.source, entry.exclude) for entry in config.artifacts + step.artifacts),
    )


def _verifier(config: TaskTable, step: StepTable, folder: Path, home: Path) -> VerifierSpec:
    shared, own = config.verifier, step.verifier
    environment = (
        _verifier_environment(config, step, folder, home) if (own.mode or shared.mode) == "separate" else None
    )
    tests: tuple[Path, ...] = ()
    if environment is None or environment.context == folder / "environment":
        tests = tuple(path for path in dict.fromkeys([folder / "tests", home / "tests"]) if path.is_dir())
        script = "test.bat" if config.environment.os == "windows" else "test.sh"
        if not any((path / script).is_file() for path in tests):
            raise InputError(
                f"{home / 'tests' / script} is missing. It must write /logs/verifier/reward.txt."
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
            CollectCommand(hook.command, hook.timeout_sec, hook.user) for hook in shared.collect + own.collect
        ),
    )


def _verifier_environment(config: TaskTable, step: StepTable, folder: Path, home: Path) -> EnvironmentSpec:
    """The nearest image or Dockerfile meant for the verifier, or else a fresh copy of the agent's."""
    table = step.verifier.environment or config.verifier.environment or config.environment
    levels = [(step.verifier.environment, home / "tests")] if config.steps else []
    for declared, context in [*levels, (config.verifier.environment, folder / "tests")]:
        if declared and declared.docker_image:
            return _environment(table, context, declared.docker_image)
        if _has_recipe(context):
            return _environment(table, context, None)
    return _environment(table, folder / "environment", config.environment.docker_image)


def _has_recipe(context: Path) -> bool:
    return (context / "Dockerfile").is_file() or (context / _COMPOSE_FILE).is_file()


def _environment(table: EnvironmentTable, context: Path, image: str | None) -> EnvironmentSpec:
    if not image and not _has_recipe(context):
        raise InputError(
            f"{context / 'Dockerfile'} is missing. Add it, or set docker_image under [environment]."
        )
    return EnvironmentSpec(
        context=context,
        image=image or None,
        upload_context=context.name == "environment" and not _has_recipe(context) and any(context.glob("*")),
        build_timeout_s=table.build_timeout_sec,
        cpus=table.cpus,
        memory_mb=table.memory_mb or table.memory,
        storage_mb=table.storage_mb or table.storage,
        workdir=table.workdir,
        env=table.env,
        network=table.baseline,
        healthcheck=_healthcheck(table.healthcheck),
        needs=tuple(_container_needs(table, context)),
    )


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


def _container_needs(table: EnvironmentTable, context: Path) -> Iterator[Need]:
    if table.gpus:
        yield Need(
            "gpu",
            f"{table.gpus} GPU(s)" + (f" of type {' or '.join(table.gpu_types)}" if table.gpu_types else ""),
        )
    if table.tpu is not None:
        yield Need("tpu", "a TPU")
    if storage_mb := table.storage_mb or table.storage:
        yield Need("storage", f"a storage limit of {storage_mb} MB")
    if table.mcp_servers:
        yield Need("mcp", "MCP servers for the agent")
    if table.skills_dir:
        yield Need("skills", f"the skills in {table.skills_dir}")
    if table.os == "windows":
        yield Need("windows", "a Windows container")
    if (context / _COMPOSE_FILE).is_file():
        yield Need("compose", f"Docker Compose, for {context.name}/{_COMPOSE_FILE}")


def _task_needs(config: TaskTable, folder: Path) -> Iterator[Need]:
    levels: list[TaskTable | StepTable] = [config, *config.steps]
    for level in levels:
        services = [entry.service for entry in level.artifacts] + [
            hook.service for hook in level.verifier.collect
        ]
        yield from (
            Need("compose", f"the Compose service {name}") for name in services if name != MAIN_SERVICE
        )
    for home in [folder, *(folder / "steps" / step.name for step in config.steps)]:
        if (home / "trajectory.json").is_file():
            yield Need("prior_context", "an agent that resumes the conversation in trajectory.json")
        if any(any((home / name).rglob(".harborignore")) for name in ("tests", "solution")):
            yield Need("harborignore", "files left out by .harborignore")
