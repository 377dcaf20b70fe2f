"""Runs code beside Harbor's own package, in the interpreter that `.ci/harbor` provides."""

import json
import os
import shlex
import shutil
import subprocess

import pytest

from tests.support.environments import docker


@pytest.fixture(scope="session")
def harbor(missing):
    """Call with a script and its arguments. Returns the JSON that the script prints."""
    python = os.environ.get("META_HARNESS_HARBOR_PYTHON")
    if not python:
        missing("Harbor is absent: run `source .ci/harbor`")

    def run(script, *arguments):
        command = [python, "-I", "-c", script, *map(str, arguments)]
        done = subprocess.run(
            command, capture_output=True, text=True, env={**os.environ, "HARBOR_TELEMETRY": "0"}
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture
def quick_compose(docker_image, tmp_path_factory, monkeypatch):
    """Harbor runs `docker compose` for each step of a trial. This `docker` goes straight to the plug-in.

    The real one first starts the plug-in to ask for its version, which is two thirds of a call.
    """
    plugins = json.loads(docker("info", "--format", "{{json .ClientInfo.Plugins}}"))
    [compose] = (plugin["Path"] for plugin in plugins if plugin["Name"] == "compose")
    program = tmp_path_factory.mktemp("bin") / "docker"
    program.write_text(
        f'#!/bin/sh\nexport GOGC=800\n[ "$1" = compose ] && shift && exec {shlex.quote(compose)} "$@"\n'
        f'exec {shlex.quote(shutil.which("docker"))} "$@"\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
