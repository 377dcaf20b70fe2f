"""What is particular to the local sandbox."""

import errno
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from meta_harness.core.config.search import SandboxConfig
from meta_harness.errors import SandboxError
from meta_harness.sandbox import Command, local, open_sandbox
from tests.support.confined import marked, output, run, script, until

READ = "for name in sys.argv[1:]: attempt(name, lambda: open(name).read())"


async def test_data_and_home_under_a_system_folder_stay_hidden(tmp_path, monkeypatch):
    files = [tmp_path / name for name in ("tool/file", "app/workspace/file", "app/data.csv", "home/file")]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("text")
    monkeypatch.setattr(local, "_SYSTEM", f"{local._SYSTEM} {tmp_path}")
    monkeypatch.setenv("HOME", str(files[3].parent))
    sandbox = open_sandbox(SandboxConfig(kind="local"), owner=tmp_path, hidden=[files[1].parent, files[2]])
    assert await output(sandbox, READ, *files) == [str(files[0])]


async def test_proc_comes_only_with_the_network(local_sandbox):
    files = ["/proc/self/maps", f"/proc/{os.getpid()}/environ"]
    assert await output(local_sandbox, READ, *files) == []
    assert await output(local_sandbox, READ, *files, network=True) == files[:1]


async def test_ways_round_the_filter_are_closed(local_sandbox):
    code = """
        import ctypes
        libc = ctypes.CDLL(None, use_errno=True)
        libc.syscall(425, 1, ctypes.create_string_buffer(120))
        print(ctypes.get_errno())
        attempt("namespace", lambda: libc.unshare(0x10000000) == 0 or "")
        attempt("memfd", lambda: os.memfd_create("m"))
        attempt("supervisor", lambda: os.kill(os.getppid(), 0))
        open("a", "w")
        os.chmod("a", 0o4755)
        print(oct(os.stat("a").st_mode))
    """
    assert await output(local_sandbox, code) == [str(errno.EPERM), "0o100755"]


async def test_too_many_processes_lose_the_newest(local_sandbox, monkeypatch):
    monkeypatch.setattr(local, "MAX_TASKS", 10)
    code = """
        import subprocess
        children = [(subprocess.Popen(["sleep", "60"]), time.sleep(0.02))[0] for _ in range(12)]
        print([child.wait() for child in children[9:]] == [-9] * 3, children[0].poll())
    """
    assert await output(local_sandbox, code) == ["True", "None"]


async def test_the_temporary_folder_is_removed_however_it_was_left(local_sandbox):
    [folder] = await output(local_sandbox, "os.makedirs('a/b'); os.chmod('a', 0); print(os.getcwd())")
    assert not Path(folder).exists()


async def test_a_failed_start_is_an_error(local_sandbox, tmp_path):
    with pytest.raises(SandboxError, match="absent"):
        await run(local_sandbox, Command(("true",), cwd=tmp_path / "absent"))


async def test_a_killed_supervisor_is_not_the_programs_fault(local_sandbox):
    marker = uuid.uuid4().hex
    code = "print(os.getppid(), os.getcwd(), flush=True); time.sleep(60)"
    async with local_sandbox.spawn(script(local_sandbox, code, marker)) as process:
        supervisor, folder = (await process.stdout.readline()).split()
        psutil.Process(int(supervisor)).kill()
        with pytest.raises(SandboxError, match="supervisor"):
            await process.wait()
    await until(lambda: not marked(marker))
    os.rmdir(folder)


async def test_no_descriptor_leaks(local_sandbox):
    await run(local_sandbox, Command(("true",)))
    before = psutil.Process().num_fds()
    for _ in range(2):
        await run(local_sandbox, Command(("true",)))
    await until(lambda: psutil.Process().num_fds() <= before)


def test_it_runs_on_a_python_with_no_pidfd_open(folder, missing):
    python = os.environ.get("META_HARNESS_OTHER_PYTHON") or missing("needs conda's Python: source .ci/conda")
    assert subprocess.run([python, "-c", "import os; os.pidfd_open"], capture_output=True).returncode == 1
    packages = [path for path in sys.path if path.endswith(("site-packages", "src"))]
    done = subprocess.run(
        [python, *folder.command("eval", "ask.py", "--json")[1:]],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(packages)},
        capture_output=True,
    )
    assert json.loads(done.stdout)["score"] == 1, done.stderr
