"""Prefect's own process workers, each on a machine that starts empty, and the deployments that they run."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil


class WorkPool:
    """Deploys what `meta-harness deployments` prints. `env` leads to the server of `api`."""

    def __init__(self, name, printed, folder, api, env):
        self.name, self.api, self._env = name, api, env
        api.post("work_pools/", name=name, type="process")
        folder.mkdir()
        (folder / "prefect.yaml").write_text(printed)
        command = [sys.executable, "-m", "prefect", "--no-prompt", "deploy", "--all"]
        done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def deployment(self, flow):
        only = {"flows": {"name": {"any_": [flow]}}, "work_pools": {"name": {"any_": [self.name]}}}
        [found] = self.api.post("deployments/filter", **only)
        return found

    def start(self, flow, **parameters):
        path = f"deployments/{self.deployment(flow)['id']}/create_flow_run"
        return self.api.post(path, parameters=parameters, state={"type": "SCHEDULED"})

    @contextmanager
    def worker(self, home, **variables):
        """At the end it is evicted: killed with all that it started, and its disk is gone."""
        (home / "tmp").mkdir(parents=True)
        own = {"HOME": home, "TMPDIR": home / "tmp", "XDG_CACHE_HOME": home / "cache", "PREFECT_HOME": home}
        env = os.environ | self._env | {name: str(path) for name, path in own.items()} | variables
        env["PREFECT_WORKER_QUERY_SECONDS"] = "1"
        command = [sys.executable, "-m", "prefect", "worker", "start", "--pool", self.name, "--limit", "1"]
        with (
            (home / "log").open("w") as log,
            psutil.Popen(command, cwd=home, env=env, stdout=log, stderr=log) as process,
        ):
            try:
                yield process
            finally:
                for each in (process, *process.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
        shutil.rmtree(home, ignore_errors=True)
