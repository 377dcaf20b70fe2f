"""A score belongs to the image that made it, not to the image's name."""

import secrets
import subprocess

import pytest

from meta_harness.domains.terminal.task import base_images
from tests.support.terminal import Yard

SCORES = "select score from leaderboard"


@pytest.fixture
def build(docker_image):
    """Call it to give one name to a new image. Returns the name and the id."""
    name, made = f"meta-harness-test:rebuilt-{secrets.token_hex(4)}", []

    def build(lines):
        recipe = f"FROM {docker_image}\nLABEL name={name}\n{lines}"
        command = ["docker", "build", "-q", "--network", "none", "-t", name, "-"]
        made.append(subprocess.check_output(command, input=recipe, text=True).strip())
        return name, made[-1]

    yield build
    subprocess.run(["docker", "rmi", "-f", *made], capture_output=True)


def test_a_rebuilt_sandbox_image_hides_the_score(folder, build, monkeypatch, tmp_path):
    name, first = build("RUN echo billing > /label")
    folder.configure(sandbox={"kind": "docker", "image": name})
    body = "def solve(self, query):\n    return {'label': open('/label').read().strip()}"
    assert folder.evaluate("read", body)["score"] == pytest.approx(1 / 3)
    build("RUN echo unknown > /label")
    assert folder.sql(SCORES) == []
    assert folder.evaluate("read")["score"] == 0
    with monkeypatch.context() as patch:
        patch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
        folder.configure(budget={"usd": 3})
        assert folder.sql(SCORES) == [(0,)]
    subprocess.run(["docker", "tag", first, name], check=True)
    assert folder.sql(SCORES) == [(pytest.approx(1 / 3),)]


@pytest.mark.parametrize("dockerfile", [None, "ENV BUILT=1"])
def test_a_rebuilt_task_image_or_base_hides_the_score(tmp_path, model, build, docker_image, dockerfile):
    yard = Yard(tmp_path / "workspace", model.url, docker_image)
    yard.image, _ = build("RUN touch /source")
    yard.task("copy", "cp /source done", dockerfile=dockerfile)
    assert yard.evaluate("obey")["score"] == 1
    build("")
    assert yard.sql(SCORES) == []
    assert yard.evaluate("obey")["score"] == 0


def test_the_bases_of_a_dockerfile(tmp_path):
    lines = [
        "ARG A=one",
        "ARG B=two",
        "from --platform=x ${A}:1 as build",
        "FROM $B",
        "FROM build",
        "FROM scratch",
    ]
    (tmp_path / "Dockerfile").write_text("\n".join(lines))
    assert base_images(tmp_path, {"B": "given"}) == ["given", "one:1"]
