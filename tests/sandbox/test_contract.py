"""What both sandboxes promise. Every file, process and listener that is aimed at is the test's own."""

import asyncio
import os
import select
import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from meta_harness.core.config.search import SandboxConfig
from meta_harness.errors import SandboxError
from meta_harness.sandbox import MAX_TASKS, Command, open_sandbox
from tests.support.confined import marked, output, run, script, until


@pytest.fixture(params=["local", "local-5.13", "docker"])
def make(request, tmp_path):
    """Opens each sandbox in turn, the local one also with only the oldest Landlock's features."""

    def make(hidden=(), **settings):
        if request.param == "docker":
            settings["image"] = request.getfixturevalue("docker_image")
        config = SandboxConfig(kind=request.param.partition("-")[0], **settings)
        sandbox = open_sandbox(config, owner=tmp_path, hidden=hidden)
        if request.param == "local-5.13":
            sandbox.abi = 1
        return sandbox

    return make


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "300"], env={"PATH": os.defpath, "SECRET": "hunter2"}) as process:
        yield process
        process.kill()


async def test_streams_and_status(sandbox):
    data = bytes(range(256)) * 8192
    async with sandbox.spawn(
        Command(("sh", "-c", "cat; echo $WORD >&2; exit 3"), env={"WORD": "é"})
    ) as process:
        process.write(data[:5])
        assert await process.stdout.readexactly(5) == data[:5]
        process.write(data[5:])
        process.close_stdin()
        assert await process.stdout.read() == data[5:]
        assert await process.stderr.read() == "é\n".encode()
        assert await process.wait() == await process.wait() == 3
        process.write(b"too late")
        process.close_stdin()


async def test_status_of_a_signal_and_of_a_missing_program(sandbox):
    assert (await run(sandbox, Command(("sh", "-c", "kill -9 $$")))).status == 137
    result = await run(sandbox, Command(("no-such-program",)))
    assert result.status == 127
    assert "no-such-program" in result.stderr


async def test_ordinary_work_is_possible(make):
    code = """
        import asyncio, shutil, sqlite3, subprocess, tempfile, threading
        assert os.getcwd() == tempfile.gettempdir() and not os.listdir()
        subprocess.run("echo echo hi > a; chmod +x a; touch -d @5 a; ./a | grep hi", shell=True, check=True)
        subprocess.run("git init -q repo; cp -p a b; sed -i s/hi/ho/ a", shell=True, check=True)
        print(int(os.stat(shutil.copy2("b", "c")).st_mtime), os.path.exists("repo/.git/HEAD"))
        asyncio.run(asyncio.to_thread(print, "thread"))
        left, right = socket.socketpair()
        socket.send_fds(left, [b"x"], [os.open("a", os.O_RDONLY)])
        print(os.read(socket.recv_fds(right, 1, 1)[1][0], 9).decode())
        child = subprocess.Popen(["sleep", "60"], start_new_session=True)
        os.kill(child.pid, 0)
        os.killpg(child.pid, signal.SIGKILL)
        print(child.wait())
    """
    assert await output(make(), code) == ["hi", "5", "True", "thread", "echo", "ho", "-9"]


async def test_only_granted_files_are_reachable(make, tmp_path):
    workspace = tmp_path / "workspace"
    view, drafts, secret = workspace / "view", workspace / "view" / "drafts", workspace / "test.csv"
    drafts.mkdir(parents=True)
    view.chmod(0o700)
    secret.write_text("labels")
    (view / "notes").write_text("notes")
    before = [path.stat() for path in (secret, view / "notes")]
    code = """
        secret = sys.argv[1]
        os.symlink(secret, "drafts/link")
        attempt("list", lambda: "test.csv" in os.listdir("..") or "")
        attempt("create", lambda: open("new", "w"))
        attempt("create-outside", lambda: open("../new", "w") and (os.path.exists(secret) or ""))
        attempt("library", lambda: open(sys.argv[2]).read())
        attempt("fchmod", lambda: os.fchmod(os.open("notes", os.O_RDONLY), 0o777))
        attempt("futimes", lambda: os.utime(os.open("notes", os.O_RDONLY), (1, 1)))
        for path in secret, "drafts/link", "notes":
            attempt(f"read:{path}", lambda: open(path).read())
            attempt(f"write:{path}", lambda: open(path, "r+"))
            attempt(f"chmod:{path}", lambda: os.chmod(path, 0o777))
            attempt(f"chown:{path}", lambda: os.chown(path, os.getuid(), os.getgid()))
            attempt(f"utime:{path}", lambda: os.utime(path, (1, 1)))
            attempt(f"xattr:{path}", lambda: os.setxattr(path, "user.a", b"b"))
            attempt(f"truncate:{path}", lambda: os.truncate(path, 0))
            attempt(f"open-truncate:{path}", lambda: os.open(path, os.O_RDONLY | os.O_TRUNC))
        for path in secret, "notes":
            attempt(f"link:{path}", lambda: os.link(path, "drafts/hard"))
            attempt(f"remove:{path}", lambda: os.remove(path))
        open("drafts/harness.py", "w").write("draft")
    """
    grants = {"cwd": view, "readable": (view,), "writable": (drafts,)}
    assert await output(make([workspace]), code, secret, pytest.__file__, **grants) == ["read:notes"]
    assert [path.stat().st_ctime_ns for path in (secret, view / "notes")] == [s.st_ctime_ns for s in before]
    assert not (workspace / "new").exists()
    assert (drafts / "harness.py").read_text() == "draft"
    assert (drafts / "harness.py").stat().st_uid == os.getuid()


async def test_hidden_paths_stay_hidden_inside_a_grant(make, tmp_path):
    names = ["open.txt", "data/open.txt", "data/test.csv", "workspace/store", "workspace/view/open.txt"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("text")
    (tmp_path / "link").symlink_to(tmp_path / "data/test.csv")
    sandbox = make([tmp_path / "workspace", tmp_path / "data/test.csv"])
    code = "for name in sys.argv[1:]: attempt(name, lambda: open(name).read())"
    readable = (tmp_path, tmp_path / "workspace/view")
    seen = await output(sandbox, code, *names, "link", cwd=tmp_path, readable=readable)
    assert seen == [name for name in names if name.endswith("open.txt")]


async def test_a_hidden_or_missing_grant_is_refused(make, tmp_path):
    sandbox = make([tmp_path])
    with pytest.raises(SandboxError, match="workspace or a dataset"):
        await run(sandbox, Command(("true",), readable=(tmp_path,)))
    with pytest.raises(SandboxError, match="does not exist"):
        await run(sandbox, Command(("true",), writable=(tmp_path / "absent",)))


@pytest.mark.parametrize("network", [False, True])
async def test_other_processes_are_out_of_reach(make, bystander, monkeypatch, network):
    monkeypatch.setenv("SECRET", "hunter2")
    code = """
        import ctypes, resource
        pid = int(sys.argv[1])
        print(os.environ.get("SECRET", ""))
        for name in "environ", "mem", "maps", "fd/0":
            attempt(name, lambda: open(f"/proc/{pid}/{name}", "rb").read(1))
        attempt("kill", lambda: os.kill(pid, signal.SIGKILL))
        attempt("pidfd", lambda: signal.pidfd_send_signal(os.pidfd_open(pid), signal.SIGKILL))
        attempt("limit", lambda: resource.prlimit(pid, resource.RLIMIT_NOFILE, (1, 1)))
        attempt("nice", lambda: os.setpriority(os.PRIO_PROCESS, pid, 19))
        attempt("affinity", lambda: os.sched_setaffinity(pid, {0}))
        attempt("ptrace", lambda: ctypes.CDLL(None).ptrace(0x4206, pid, 0, 0) == 0 or "")
    """
    assert await output(make(), code, bystander.pid, network=network) == []
    assert bystander.poll() is None


@pytest.fixture
def listeners(tmp_path_factory):
    """Open sockets of every kind, and a script that tries each."""
    folder = tmp_path_factory.mktemp("s")
    places = {
        "tcp": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        "udp": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        "unix": (socket.AF_UNIX, socket.SOCK_STREAM, str(folder / "a")),
        "datagram": (socket.AF_UNIX, socket.SOCK_DGRAM, str(folder / "b")),
        "abstract": (socket.AF_UNIX, socket.SOCK_STREAM, f"\0{uuid.uuid4()}"),
    }
    with ExitStack() as stack:
        opened, lines = {}, []
        for name, (family, kind, address) in places.items():
            opened[name] = listener = stack.enter_context(socket.socket(family, kind))
            listener.bind(address)
            target = repr(listener.getsockname())
            if kind == socket.SOCK_STREAM:
                listener.listen()
                lines.append(f"attempt('', lambda: socket.socket({family:d}).connect({target}))")
            else:
                lines.append(f"attempt('', lambda: socket.socket({family:d}, 2).sendto(b'x', {target}))")
            if name == "datagram":
                lines.append(f"attempt('', lambda: socket.socketpair(type=2)[0].sendto(b'x', {target}))")
        yield "\n".join(lines), opened


def reached(opened):
    return [name for name, listener in opened.items() if select.select([listener], [], [], 0)[0]]


async def test_no_connection_can_be_opened(make, listeners):
    code, opened = listeners
    await output(make(), code)
    assert reached(opened) == []


async def test_the_network_does_not_include_unix_sockets(sandbox, listeners):
    code, opened = listeners
    await output(sandbox, code, network=True)
    # A container's loopback is its own.
    assert reached(opened) == (["tcp", "udp"] if sandbox.name == "local" else [])


async def test_shared_memory_counts_once_and_only_the_largest_process_dies(make):
    code = """
        def child(work):
            if not (pid := os.fork()):
                work()
                os._exit(0)
            return pid
        def hog():
            kept = [b"x" * 2**20 for _ in range(300)]
            time.sleep(60)
        learned = b"x" * 60 * 2**20
        workers = [child(lambda: time.sleep(60)) for _ in range(16)]
        time.sleep(0.3)
        print(os.waitstatus_to_exitcode(os.waitpid(child(hog), 0)[1]))
        time.sleep(0.3)
        print(os.waitpid(-1, os.WNOHANG)[0])
    """
    assert await output(make(memory_mb=256), code) == ["-9", "0"]


async def test_copies_of_shared_memory_count(sandbox_config, tmp_path):
    code = """
        learned = bytearray(b"x") * 60 * 2**20
        for _ in range(4):
            if not os.fork():
                time.sleep(0.3)
                learned[::4096] = bytes(len(learned) // 4096)
                time.sleep(60)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    sandbox = open_sandbox(sandbox_config.model_copy(update={"memory_mb": 200}), owner=tmp_path, hidden=())
    result = await run(sandbox, script(sandbox, code))
    # All five processes are of one size, so the kernel may take the parent.
    assert result.stdout == "-9\n" or (sandbox.name, result.status) == ("docker", 137)


async def test_tasks_are_limited(sandbox):
    code = f"""
        import threading
        threading.stack_size(2**16)
        if not os.fork():
            try:
                for _ in range({MAX_TASKS + 10}):
                    threading.Thread(target=time.sleep, args=(60,)).start()
            except RuntimeError:
                os._exit(1)
            time.sleep(30)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert await output(sandbox, code) == ["-9" if sandbox.name == "local" else "1"]


DAEMON = """
if not os.fork():
    os.setsid()
    if os.fork():
        os._exit(0)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print(os.getcwd(), flush=True)
time.sleep(120)
"""


async def test_leaving_ends_every_descendant(sandbox):
    marker = uuid.uuid4().hex
    async with sandbox.spawn(script(sandbox, DAEMON, marker)) as process:
        await process.stdout.readline()
        assert sys.platform != "linux" or len(marked(marker)) >= 2
    assert marked(marker) == []
    assert await process.wait() == 137


async def test_descendants_end_with_the_program(sandbox):
    assert (await run(sandbox, Command(("sh", "-c", "setsid sleep 1000 & exit 4")))).status == 4


async def test_leaving_does_not_wait_for_unread_output(sandbox):
    marker = uuid.uuid4().hex
    async with sandbox.spawn(Command(("yes", marker))) as process:
        process.write(bytes(2**22))
        await until(lambda: process.stdout._paused)
    assert marked(marker) == []


async def test_a_cancelled_start_leaves_nothing(sandbox):
    marker = uuid.uuid4().hex
    task = asyncio.create_task(run(sandbox, script(sandbox, DAEMON, marker)))
    await asyncio.sleep(0.01)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert marked(marker) == []


HOST = """
import asyncio, sys
from pathlib import Path
from meta_harness.core.config.search import SandboxConfig
from meta_harness.sandbox import Command
from meta_harness.sandbox import open_sandbox

async def main(config, *argv):
    sandbox = open_sandbox(SandboxConfig.model_validate_json(config), owner=Path.cwd(), hidden=())
    async with sandbox.spawn(Command(argv)) as process:
        print((await process.stdout.readline()).decode(), end="", flush=True)
        await process.wait()
asyncio.run(main(*sys.argv[1:]))
"""


async def test_the_hosts_death_ends_every_descendant(sandbox, sandbox_config, tmp_path):
    marker = uuid.uuid4().hex
    argv = [
        sys.executable,
        "-c",
        HOST,
        sandbox_config.model_dump_json(),
        *script(sandbox, DAEMON, marker).argv,
    ]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, cwd=tmp_path, text=True) as host:
        temporary = host.stdout.readline().strip()
        host.kill()
    assert temporary
    await until(lambda: not marked(marker))
    if sandbox.name == "local":
        await until(lambda: not Path(temporary).exists())
