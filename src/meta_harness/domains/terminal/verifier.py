"""Runs a step's tests and reads their reward, in a container that keeps both from the agent."""

import asyncio
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from meta_harness.domains.terminal.box import Box
from meta_harness.domains.terminal.collect import Collector
from meta_harness.domains.terminal.phases import Phase
from meta_harness.domains.terminal.rewards import FILES, Rewards, parse_rewards
from meta_harness.domains.terminal.task.records import VerifierSpec

_RESULTS = "/logs/verifier"
_MAX_REWARD_BYTES = 2**20


async def verify(
    box: Box, spec: VerifierSpec, phase: Phase, collector: Collector, env: Mapping[str, str], scratch: Path
) -> Rewards:
    """The step's tests are laid over those that the container already has."""
    if spec.environment:
        # The image or an artifact may have put a reward there.
        await box.chore(f"rm -rf {_RESULTS}; mkdir -p {_RESULTS} && chmod 777 {_RESULTS}")
    if spec.tests:
        staged = Path(tempfile.mkdtemp(dir=scratch))
        await asyncio.to_thread(_stage, spec.tests, staged)
        await box.environment.upload(staged, "/tests")
    else:
        await box.chore("chmod +x /tests/test.sh")
    result = await box.run(phase, "/tests/test.sh", spec.timeout_s, spec.user, env)
    folder = await collector.take(_RESULTS)
    if result.timed_out:
        raise TimeoutError(f"The verifier ran for more than {spec.timeout_s:g} s")
    files = [folder / name for name in FILES if (folder / name).is_file()]
    return parse_rewards(
        {f.name: f.read_bytes() if f.stat().st_size <= _MAX_REWARD_BYTES else b"" for f in files}
    )


def _stage(tests: Sequence[Path], staged: Path) -> None:
    for folder in tests:
        shutil.copytree(folder, staged, dirs_exist_ok=True, ignore=_dangling)
        # The originals may be read-only, and the script need not be executable.
        for path in [staged, *staged.rglob("*")]:
            path.chmod(path.stat().st_mode | (0o700 if path.name == "test.sh" else 0o600))


def _dangling(folder: str, names: list[str]) -> list[str]:
    """`ignore_dangling_symlinks` would look for a relative link's target from the working folder."""
    return [name for name in names if not Path(folder, name).exists()]
