import asyncio
import io
import os
import sys
import tarfile
import time
import uuid
from contextlib import suppress

import psutil
import pytest

from meta_harness.domains.terminal.environment import (
    MAX_ALLOWED_HOSTS,
    MAX_DOWNLOAD_ENTRIES,
    BuildError,
    Capabilities,
    CommandResult,
    ContainerLostError,
    Download,
    EngineLostError,
    MissingPathError,
    Spec,
    StartError,
    TooLargeError,
)
from meta_harness.domains.terminal.environment.container import extract
from meta_harness.domains.terminal.environment.engine import open_engine
from meta_harness.domains.terminal.environment.images import content_key
from meta_harness.domains.terminal.task import NetworkPolicy
from meta_harness.errors import InputError
from meta_harness.pruning.machine import task_images
from meta_harness.sandbox.endpoint import engine_socket
from meta_harness.store.layout import Layout
from tests.support.environments import OFFLINE, containers_of, docker, eventually, exists, is_podman
from tests.support.sandboxes import IMAGE


def context(folder, lines):
    folder.mkdir(exist_ok=True)
    (folder / "Dockerfile").write_text(f"FROM {IMAGE}\n{lines} # {uuid.uuid4()}\n")
    return folder


def test_each_unmet_need_is_named():
    capabilities = Capabilities(cpus=2, memory_mb=100, route=False)
    assert not capabilities.unmet(2, 100, [NetworkPolicy()])
    crowded = NetworkPolicy("allowlist", ("a.test",) * (MAX_ALLOWED_HOSTS + 1))
    assert set(capabilities.unmet(3, 101, [crowded])) == {"cpus", "memory", "network"}


async def test_an_image_is_built_once_and_its_entrypoint_survives(task_engine, tmp_path):
    folder = context(
        tmp_path / "context",
        'ENTRYPOINT ["sh", "-c", "touch /entered; exec \\"$@\\"", "sh"]\nARG TOKEN\n'
        'ARG N\nRUN echo "built $TOKEN $N"',
    )
    engines = [task_engine, task_engine, await open_engine(tmp_path, IMAGE)]
    images = await asyncio.gather(
        *(e.build(folder, timeout_s=120, args={"TOKEN": "s3cret", "N": "1"}) for e in engines)
    )
    try:
        (built,) = (image for image in images if image.output)
        assert {image.id for image in images} == {built.id}
        assert "built [redacted] 1" in built.output and "s3cret" not in built.output
        spec = Spec(built.id, cpus=0.5, memory_mb=64, workdir="/made", env={"A": "s3cret"}, network=OFFLINE)
        async with task_engine.environment(spec) as environment:
            result = await environment.exec(
                "until ls /entered; do sleep .1; done; pwd; echo $A", timeout_s=30
            )
            assert result.stdout == "/entered\n/made\ns3cret\n"
            shown = "{{.HostConfig.NanoCpus}} {{.HostConfig.Memory}} {{.Mounts}} {{.Config.Labels}}"
            found = docker("inspect", "-f", shown, environment.name)
            assert found.startswith("500000000 67108864 [] ") and "s3cret" not in found + repr(spec)
    finally:
        docker("rmi", images[0].id)


async def test_prune_removes_the_image_of_a_folder_that_has_changed(task_engine, tmp_path):
    (layout := Layout(tmp_path)).store.mkdir()
    lines = "RUN head -c 1000000 /dev/urandom > /data"
    old, new = [await task_engine.build(context(tmp_path / "task", lines), timeout_s=120) for _ in range(2)]
    try:
        assert not task_images(layout, time.time() - 3600).freed.count
        removal = task_images(layout, time.time())
        assert removal.freed.count == 1
        assert is_podman() or removal.freed.bytes == 1_000_000
        removal.apply()
        held = docker("images", "-q", "--no-trunc")
        assert new.id in held and old.id not in held
        assert len(list(layout.built_images.iterdir())) == 1
    finally:
        docker("rmi", new.id)


BUILDKIT = """# syntax=docker/dockerfile:1.7
FROM {}
COPY --chmod=750 script /bin/script
COPY <<'END' /query.sql
select $1
FROM Users;
END
RUN --mount=type=cache,target=/cache <<END
touch /cache/kept
echo {} > /made
END
"""


async def test_a_dockerfile_may_use_buildkit(task_engine, tmp_path, monkeypatch):
    (folder := tmp_path / "context").mkdir()
    (folder / "Dockerfile").write_text(BUILDKIT.format(IMAGE, mark := uuid.uuid4().hex))
    (folder / "script").write_text("cat /query.sql /made; stat -c %a $0; ls /cache/kept")
    (folder / ".dockerignore").write_text("script")
    (folder / "Dockerfile.dockerignore").write_text("other")
    if not is_podman():
        with monkeypatch.context() as patch, pytest.raises(BuildError, match="install Docker's buildx"):
            patch.setenv("PATH", "")
            await task_engine.build(folder, timeout_s=120)
    image = await task_engine.build(folder, timeout_s=120)
    try:
        async with task_engine.environment(Spec(image.id, network=OFFLINE)) as environment:
            assert (await environment.exec("/bin/script")).stdout == f"select $1\nFROM Users;\n{mark}\n750\n"
    finally:
        docker("rmi", image.id)


def test_an_images_key_follows_content_modes_and_arguments(tmp_path):
    (context(tmp_path, "RUN true") / ".dockerignore").write_text("notes\n")
    (script := tmp_path / "run").write_text("a")
    keys = [content_key(tmp_path, {}), content_key(tmp_path, {"A": "1"})]
    os.utime(script, (0, 0))
    (tmp_path / "notes").touch()
    assert content_key(tmp_path, {}) == keys[0]
    for change in (lambda: script.write_text("b"), lambda: script.chmod(0o700)):
        change()
        keys.append(content_key(tmp_path, {}))
    assert len(set(keys)) == 4


async def test_a_broken_or_slow_build_keeps_its_output_and_leaves_nothing(task_engine, tmp_path):
    with pytest.raises(BuildError, match=r"(code:|status) 3") as broken:
        await task_engine.build(context(tmp_path, "RUN expr 6 \\* 7000; exit 3"), timeout_s=120)
    assert "42000" in broken.value.output and not broken.value.timed_out
    mark = uuid.uuid4().hex
    with pytest.raises(BuildError, match="took over") as slow:
        await task_engine.build(context(tmp_path, f"RUN sleep 99; : {mark}"), timeout_s=2)
    assert slow.value.timed_out
    if not is_podman():
        await eventually(lambda: not any(mark in str(p.info) for p in psutil.process_iter(["cmdline"])))
    assert not (await task_engine.fetch(IMAGE, timeout_s=1)).output


async def test_exec_is_scoped_and_its_services_keep_their_output(environment):
    result = await environment.exec(
        "whoami; pwd; echo $B >&2; exit 4", user="nobody", cwd="/etc", env={"B": "b"}
    )
    assert result == CommandResult("nobody\n/etc\n", "b\n", 4)
    assert (await environment.exec("echo ${B-none}")).stdout == "none\n"
    for options in ({"user": "absent"}, {"cwd": "/absent"}):
        result = await environment.exec("echo ran", **options)
        assert result.exit_code == 126 and "absent" in result.stderr and not result.stdout
    with pytest.raises(InputError) as refused:
        await environment.exec("true", env={"KEY": "s3cret\0"})
    assert "s3cret" not in str(refused.value)
    await environment.exec("(for n in 1 2 3 4; do sleep 1; echo || exit; done; touch /done) &")
    assert (await environment.exec("until [ -e /done ]; do sleep .1; done", timeout_s=30)).exit_code == 0


async def test_files_travel_both_ways_and_links_stay_behind(environment, tmp_path):
    source, back = tmp_path / "source", tmp_path / "back"
    (source / "deep").mkdir(parents=True)
    (source / "deep" / "data").write_bytes(b"\0\xff")
    (source / "deep" / "data").chmod(0o600)
    await environment.upload(source, "/new/place")
    await environment.upload(source / "deep" / "data", "/new/place/one")
    assert (await environment.exec("cmp one deep/data", cwd="/new/place", user="nobody")).exit_code == 0
    await environment.exec("ln -s /etc/passwd link; mkfifo pipe; chmod 4755 one", cwd="/new/place")
    assert await environment.download("/new/place", back) == Download(("deep/data", "one"))
    assert sorted(path.name for path in back.iterdir()) == ["deep", "one"]
    assert (back / "one").read_bytes() == b"\0\xff" and (back / "one").stat().st_mode == 0o100755
    assert (await environment.download("/new/place/deep/data", back)).files == ("data",)
    # Podman follows the link, inside the container.
    assert await environment.download("/new/place/link", back) == Download(("link",) * is_podman())
    assert not (back / "link").is_symlink()
    with pytest.raises(MissingPathError):
        await environment.download("/absent", back)
    await environment.exec("truncate -s 1T /huge")
    with pytest.raises(TooLargeError):
        await environment.download("/huge", back, max_bytes=10)


def test_a_hostile_archive_writes_nothing_outside(tmp_path):
    def archive(names):
        spool = io.BytesIO()
        with tarfile.open(fileobj=spool, mode="w") as writer:
            for name in names:
                writer.addfile(tarfile.TarInfo(name))
        spool.seek(0)
        return spool

    (folder := tmp_path / "in").mkdir()
    (folder / "link").symlink_to(tmp_path)
    assert extract(archive(["../out", f"{tmp_path}/out", "link/out", "fine"]), folder, 9).files == ("fine",)
    assert os.listdir(tmp_path) == ["in"]
    with pytest.raises(TooLargeError):
        extract(archive(["x"] * (MAX_DOWNLOAD_ENTRIES + 1)), folder, 9)


async def test_a_lost_container_is_told_from_a_failed_start(task_engine, environment, tmp_path):
    with pytest.raises(StartError):
        await task_engine.environment(Spec(IMAGE, workdir="/etc/passwd", network=OFFLINE)).start()
    running = asyncio.create_task(environment.exec("touch /begun; sleep 99"))
    await exists(environment, "/begun")
    docker("kill", environment.name)
    with pytest.raises(ContainerLostError):
        await running
    docker("rm", environment.name)
    for attempt in (
        environment.exec("true"),
        environment.download("/etc", tmp_path),
        environment.save("/etc", tmp_path / "etc.tar"),
    ):
        with pytest.raises(ContainerLostError):
            await attempt


async def test_a_lost_engine_is_named(docker_image, tmp_path, tmp_path_factory, monkeypatch):
    link, real = tmp_path_factory.mktemp("e") / "s", engine_socket()
    link.symlink_to(real)
    with monkeypatch.context() as patch:
        patch.setenv("DOCKER_HOST", f"unix://{link}")
        engine = await open_engine(tmp_path, IMAGE)
    async with engine.environment(Spec(IMAGE, network=OFFLINE)) as environment:
        link.unlink()
        environment._container.api.close()
        for attempt in (environment.exec("true"), engine.build(context(tmp_path, "RUN true"), timeout_s=9)):
            with pytest.raises(EngineLostError):
                await attempt
        link.symlink_to(real)


async def test_repeated_cancellation_leaves_no_container(task_engine, tmp_path):
    async def trial():
        async with task_engine.environment(Spec(IMAGE, network=OFFLINE)) as environment:
            await environment.exec("sleep 99")

    for delay_s in (0, 0.2, 1):
        running = asyncio.create_task(trial())
        await asyncio.sleep(delay_s)
        while running.cancel():
            await asyncio.sleep(0.01)
        with suppress(asyncio.CancelledError):
            await running
        assert not containers_of(tmp_path)


async def test_a_killed_host_leaves_no_container(docker_image, tmp_path):
    program = f"""
import asyncio, os, pathlib
from meta_harness.domains.terminal.environment import Spec
from meta_harness.domains.terminal.task import NetworkPolicy
from meta_harness.domains.terminal.environment.engine import open_engine
async def main():
    engine = await open_engine(pathlib.Path({str(tmp_path)!r}), {IMAGE!r})
    async with engine.environment(Spec({IMAGE!r}, network=NetworkPolicy("no-network"))):
        os.kill(os.getpid(), 9)
asyncio.run(main())
"""
    assert await (await asyncio.create_subprocess_exec(sys.executable, "-c", program)).wait() == -9
    await eventually(lambda: not containers_of(tmp_path))
