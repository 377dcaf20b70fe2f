"""Our lifecycle beside Harbor's own, on one engine. All traffic goes to this file's own containers."""

import asyncio
import json
import re
import shutil
import subprocess
import uuid

import pytest

from benchmarks.peers import harbor_trials
from meta_harness.core.config import Config
from meta_harness.domains.terminal.agents import Nothing, Oracle
from meta_harness.domains.terminal.lifecycle import Lifecycle
from meta_harness.domains.terminal.load import load_task
from meta_harness.domains.terminal.provision import open_provisioner
from meta_harness.records import Outcome
from tests.support.environments import docker
from tests.support.task_folders import task_folder
from tests.terminal.parity_cases import DONE, FAULTS, FEATURES, FROM, Ending

pytestmark = [pytest.mark.timeout(900), pytest.mark.usefixtures("harbor", "quick_compose")]

HARBOR_AGENTS = {"oracle": "oracle", "idle": "nop", "cheat": "obey"}
HARBOR_ERRORS = {
    "RuntimeError": "no container",
    "HealthcheckError": "unhealthy",
    "AgentTimeoutError": "agent timed out",
    "VerifierTimeoutError": "tests timed out",
    "RewardFileNotFoundError": "no reward",
    "VerifierOutputParseError": "no reward",
}
OUR_ERRORS = {
    "build BuildError": "no container",
    "health_check CommandError": "unhealthy",
    "agent_run AgentError": "agent failed",
    "agent_run AgentTimeout": "agent timed out",
    "verify TimeoutError": "tests timed out",
    "verify RewardError": "no reward",
    "agent_run ContainerLostError": "stopped",
}
# Debian 12's nft knows the priority `dstnat` of the output hook only by its number.
DOCKERFILE = """
STOPSIGNAL SIGKILL
WORKDIR /app
COPY nft /opt/nft
COPY --chmod=755 <<'END' /usr/sbin/nft
#!/bin/bash
if [ "$1" = --file ]; then exec < <(sed s/dstnat/-100/); fi
exec /opt/nft/ld-* --library-path /opt/nft /opt/nft/nft "$@"
END
COPY --chmod=755 <<END /usr/bin/gost
#!/bin/sh
exec sleep infinity
END
"""


class Obey:
    name = "obey"

    async def work(self, container, step, phase, timeout_s):
        result = await container.run(phase, step.instruction, timeout_s, step.agent.user)
        return Outcome("timeout" if result.timed_out else "ok")


@pytest.fixture
def image(docker_image, missing, tmp_path):
    """The test image, quick to stop, and with what Harbor's network sidecar needs to shut a network.

    Its proxy, gost, is in neither Debian nor conda-forge. Without it, its rules refuse every connection.
    """
    nft = shutil.which("nft") or missing("needs nftables: source .ci/harbor")
    context = tmp_path / "image"
    (context / "nft").mkdir(parents=True)
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", nft], text=True))
    for path in [nft, *libraries]:
        shutil.copy(path, context / "nft")
    (context / "Dockerfile").write_text(f"FROM {docker_image}\n{DOCKERFILE}")
    built = docker("build", "-q", context)
    # Harbor keeps its sidecar's image for as long as its base has the same name.
    docker("tag", built, name := f"meta-harness-test:parity-{built[-12:]}")
    return name


@pytest.fixture
def server(docker_image):
    """The address of a web server that every bridge of the engine can reach."""
    name = f"meta-harness-test-{uuid.uuid4().hex[:12]}"
    gateway = docker("network", "inspect", "-f", "{{(index .IPAM.Config 0).Gateway}}", "bridge")
    docker(
        "run", "-d", f"--name={name}", f"-p={gateway}::80", docker_image, "python3", "-m", "http.server", 80
    )
    try:
        docker("exec", name, "curl", "-s", "--retry", 9, "--retry-connrefused", "127.0.0.1")
        yield docker("port", name, 80)
    finally:
        docker("rm", "-f", name)


def write(folder, case, names):
    def filled(text):
        return text and re.sub("@([A-Z]+)@", lambda found: names[found[1]], text)

    files = {"environment/Dockerfile": FROM, "tests/test.sh": DONE} | case.files
    task_folder(folder, filled(case.toml), {name: filled(text) for name, text in files.items()})
    for name, text in files.items():
        if text and text.startswith("#!"):
            (folder / name).chmod(0o755)
    return load_task(folder)


async def run_ours(provisioner, tasks, trials):
    """Each trial's ending, and the words of its error."""
    slots = asyncio.Semaphore(provisioner.settings.concurrency)

    async def run(task, agent):
        agents, steps = {"oracle": Oracle(provisioner, task), "idle": Nothing(), "cheat": Obey()}, []
        async with slots:
            result = await Lifecycle(provisioner, task, agents[agent], steps.append).run()
        phases = [(step.input, json.loads(step.detail)) for step in steps if step.kind == "phase"]
        errors = (f"{name} {phase['exception_type']}" for name, phase in phases if phase["status"] != "ok")
        error = next(errors, None)
        return Ending(result.rewards or None, OUR_ERRORS.get(error, error)), result.fault

    return await asyncio.gather(*(run(tasks[name], agent) for name, agent in trials))


async def run_harbors(root, image, trials):
    async with harbor_trials(root / "harbor", image) as run:
        results = await run([(root / name, HARBOR_AGENTS[agent]) for name, agent in trials])
    return [(Ending(r["rewards"], HARBOR_ERRORS.get(r["error"], r["error"])), r["message"]) for r in results]


def differences(found, expected):
    found, expected = ({**(ending.rewards or {}), "error": ending.error} for ending in (found, expected))
    pairs = {name: (found.get(name), expected.get(name)) for name in found | expected}
    return [f"{name} is {one}, not {other}" for name, (one, other) in pairs.items() if one != other]


async def compare(cases, root, image, **names):
    settings = {
        "task": {"domain": "terminal", "search": "."},
        "sandbox": {"image": image},
        "terminal": {"host_variables": ["PARITY_HOST"]},
    }
    provisioner = await open_provisioner(root, Config.model_validate(settings))
    tasks = {name: write(root / name, case, {"IMAGE": image, **names}) for name, case in cases.items()}
    assert await provisioner.refusals(tasks.values()) == {}
    trials = [(name, agent) for name, case in cases.items() for agent in case.endings]
    async with asyncio.TaskGroup() as group:
        ours = group.create_task(run_ours(provisioner, tasks, trials))
        harbors = group.create_task(run_harbors(root, image, trials))
    wrong = []
    for side, run in (("Ours", ours), ("Harbor", harbors)):
        for (name, agent), (ending, message) in zip(trials, run.result(), strict=True):
            expected = cases[name].endings | (cases[name].in_harbor if side == "Harbor" else {})
            if found := differences(ending, expected[agent]):
                wrong.append(f"{side}, {name}, {agent}: {'; '.join(found)}. {message or ''}")
    assert not wrong, "\n".join(wrong)


async def test_each_feature_earns_what_it_does_in_harbor(tmp_path, image, server, monkeypatch):
    monkeypatch.setenv("PARITY_HOST", "from-host")
    await compare(FEATURES, tmp_path, image, SERVER=server)


async def test_each_fault_ends_as_it_does_in_harbor(tmp_path, image):
    await compare(FAULTS, tmp_path, image)
