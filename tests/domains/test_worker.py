import asyncio

import psutil
import pytest

from meta_harness.core.worker import Worker

PROGRAM = """
import os, subprocess, sys, time
from meta_harness.core.worker import Channel

def echo(value):
    print("noise", sys.stdin.read())
    return value

Channel().serve(
    echo=echo,
    variables=lambda: sorted(os.environ),
    child=lambda: subprocess.Popen(["/bin/sleep", "60"]).pid,
    hang=lambda: time.sleep(60),
    die=lambda: sys.exit("last words"),
)
"""


@pytest.fixture
def worker(tmp_path, monkeypatch):
    (tmp_path / "served.py").write_text(PROGRAM)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HOST_KEY", "secret")
    worker = Worker("served", env={})
    yield worker
    worker.close()
    assert worker.process.returncode is not None


def test_values_come_back_whatever_the_worker_prints_or_reads(worker):
    large = "é\n" * 10**6
    assert worker.call("echo", 60, value=[large, float("nan")]) == [large, None]
    assert "HOST_KEY" not in worker.call("variables", 60)
    worker.close()
    assert worker.process.returncode == 0


def test_an_overrun_kills_the_worker_and_its_children(worker):
    child = psutil.Process(worker.call("child", 60))
    with pytest.raises(TimeoutError):
        worker.call("hang", 0.05)
    assert worker.process.returncode == -9
    assert not psutil.wait_procs([child], timeout=2)[1] or child.status() == psutil.STATUS_ZOMBIE


async def test_cancelling_a_call_kills_the_worker(worker):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(worker.acall("hang", 60), 0.05)
    assert worker.process.returncode == -9


def test_a_death_is_reported_with_what_was_printed(worker):
    with pytest.raises(ChildProcessError, match="last words"):
        worker.call("die", 60)
