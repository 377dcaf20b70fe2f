"""Each way of installing gives a program that runs away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

ROOT = Path(__file__).parents[1]
RESOURCES = {
    "flows": ROOT / "flows",
    "sql": ROOT / "sql",
    "data": ROOT / "data",
    "proposer/prompts": ROOT / "src/meta_harness/proposer/prompts",
}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in found}


def test_constraints_hold_only_versions():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    assert lines
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/@]+)?", line)] == []


@pytest.mark.skipif(not os.environ.get("CI"), reason="installs every dependency; set CI=true to run it")
def test_a_git_url_the_sdist_and_the_wheel_install_one_program(folder, model, tmp_path, prefect_env, missing):
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        missing("needs git, and a clone to install from")
    uv, venv, dist = find_uv_bin(), tmp_path / "venv", tmp_path / "dist"
    model.reply = lambda prompt: "billing"
    folder.configure(search={"seeds": ["zero_shot"], "candidates": 1})
    run(uv, "build", "--python", sys.executable, "--wheel", "--sdist", "--out-dir", dist, ROOT)
    run(uv, "venv", "--python", sys.executable, venv)
    install = uv, "pip", "install", "--python", venv, "-c", ROOT / "constraints.txt"
    [wheel], [sdist] = dist.glob("*.whl"), dist.glob("*.tar.gz")
    installed = []
    for source in f"git+{ROOT.as_uri()}", sdist, wheel:
        run(*install, "--reinstall-package", "meta-harness-flows", source, cwd=tmp_path)
        [package] = venv.glob("lib/*/site-packages/meta_harness")
        installed.append(files(package))
    assert installed[0] == installed[1] == installed[2]
    for name, original in RESOURCES.items():
        assert files(package / name) == files(original)
    command = venv / "bin/meta-harness", "search", "--iterations", 1
    assert "100.0%" in run(*command, cwd=folder.root, env=os.environ | prefect_env)
