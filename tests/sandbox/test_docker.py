"""What is particular to the Docker sandbox, on a real engine."""

import subprocess
from contextlib import AsyncExitStack, suppress

import pytest

from meta_harness.core.config.search import SandboxConfig
from meta_harness.errors import SandboxError
from meta_harness.records import Tree
from meta_harness.runtime.session import HarnessSession
from meta_harness.sandbox import Command, open_sandbox
from meta_harness.sandbox.endpoint import engine_socket
from meta_harness.sandbox.engine import MACHINE, OWNER, PID, STARTED, DockerEngine, labels


@pytest.fixture
def config(docker_image):
    return SandboxConfig(image=docker_image)


@pytest.fixture
def api(docker_image):
    with DockerEngine(engine_socket()).api as api:
        yield api


def owned(api, owner):
    return [each["Id"] for each in api.containers(all=True, filters={"label": f"{OWNER}={owner}"})]


async def test_the_container_is_locked_down_and_then_removed(config, api, tmp_path):
    sandbox = open_sandbox(config, owner=tmp_path, hidden=())
    async with sandbox.spawn(Command(("sh", "-c", "cat /proc/self/status; echo END; cat"))) as process:
        report = (await process.stdout.readuntil(b"END")).decode()
        [container] = owned(api, tmp_path)
        settings = api.inspect_container(container)["HostConfig"]
    status = {name: value.split() for name, _, value in (line.partition(":") for line in report.splitlines())}
    assert int(status["CapBnd"][0], 16) == 0
    assert status["NoNewPrivs"] == ["1"]
    assert "0" not in status["Uid"]
    assert settings["ReadonlyRootfs"] and settings["Init"]
    assert settings["Memory"] == settings["MemorySwap"] == 4096 * 2**20
    assert settings["LogConfig"]["Type"] == "none"
    assert owned(api, tmp_path) == []


ASKING = """
from meta_harness.harness import BaseHarness
class Harness(BaseHarness):
    def learn(self, example):
        self.request("ping")
    def solve(self, query):
        return {"label": self.request("ping")}
"""


@pytest.mark.parametrize("stage", ["learn", "solve"])
@pytest.mark.parametrize("how", ["kill", "stop", "remove"])
async def test_a_container_ended_from_outside_is_not_scored(config, api, tmp_path, stage, how):
    class Host:
        def record(self, step): ...

        def restart(self): ...

        async def call(self, service, arguments):
            [container] = owned(api, tmp_path)
            api.remove_container(container, force=True) if how == "remove" else getattr(api, how)(container)

    sandbox, host = open_sandbox(config, owner=tmp_path, hidden=()), Host()
    task = {"domain": "classification", "description": "", "labels": ["a"], "multi_label": False}
    row = {"input": "x", "label": "a", "labels": ["a"], "prediction": None}
    stack = AsyncExitStack()
    session = await stack.enter_async_context(
        HarnessSession(sandbox, config, Tree.of(ASKING), task=task, concurrency=1)
    )
    try:
        assert (await session.load(host)).status == "ok"
        with pytest.raises(SandboxError):
            await (session.learn([row], host) if stage == "learn" else session.solve("x", host))
    finally:
        # Closing may report the same failure again.
        with suppress(SandboxError):
            await stack.aclose()


async def test_a_lost_engine_is_no_exit_status(config, tmp_path, monkeypatch):
    def lost(*_, **__):
        raise ConnectionError("gone")

    sandbox = open_sandbox(config, owner=tmp_path, hidden=())
    monkeypatch.setattr(sandbox._engine.api, "wait", lost)
    async with sandbox.spawn(Command(("true",))) as process:
        with pytest.raises(SandboxError, match="lost the sandbox"):
            await process.wait()


def test_only_the_containers_of_dead_hosts_are_swept(config, api, tmp_path):
    with subprocess.Popen(["true"]) as dead:
        pass

    def create(changes):
        return api.create_container(config.image, "true", labels=labels(tmp_path) | changes)["Id"]

    kept = [create({}), create({PID: str(dead.pid), MACHINE: "another"})]
    try:
        create({PID: str(dead.pid)})
        create({STARTED: "before the number was reused"})
        open_sandbox(config, owner=tmp_path, hidden=())
        assert sorted(owned(api, tmp_path)) == sorted(kept)
    finally:
        for container in kept:
            api.remove_container(container)
