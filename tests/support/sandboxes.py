"""Real sandboxes for tests. `source .ci/docker` provides the engine and the image."""

import os
import subprocess
from functools import cache

import pytest

from meta_harness.core.config.search import SandboxConfig
from meta_harness.sandbox import open_sandbox

IMAGE = os.environ.get("META_HARNESS_TEST_IMAGE", SandboxConfig().image)


@cache
def image_is_present():
    try:
        return subprocess.run(["docker", "image", "inspect", IMAGE], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


@pytest.fixture
def docker_image(missing):
    """The name of an image that the engine already holds: tests never pull one."""
    if not image_is_present():
        missing(f"needs a Docker engine that holds {IMAGE}: source .ci/docker")
    return IMAGE


@pytest.fixture(params=["local", "docker"])
def sandbox_config(request):
    """Settings for each kind of sandbox in turn."""
    if request.param == "docker":
        return SandboxConfig(kind="docker", image=request.getfixturevalue("docker_image"))
    return SandboxConfig(kind="local")


@pytest.fixture
def sandbox(sandbox_config, tmp_path):
    return open_sandbox(sandbox_config, owner=tmp_path, hidden=())


@pytest.fixture
def local_sandbox(tmp_path):
    return open_sandbox(SandboxConfig(kind="local"), owner=tmp_path, hidden=())
