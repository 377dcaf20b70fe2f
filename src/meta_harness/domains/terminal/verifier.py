"""Runs a step's tests, and reads a reward that only they can have written.

What the agent left running stays up, since a task may have asked for a service. So the reward moves instead:
our copy of the tests writes it to a folder whose name is drawn after the agent has finished.
"""

import asyncio
import secrets
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from meta_harness.domains.terminal.box import Box
from meta_harness.domains.terminal.collect import Collector
from meta_harness.domains.terminal.phases import Phase
from meta_harness.domains.terminal.rewards import FILES, Rewards, parse_rewards
from meta_harness.domains.terminal.task.records import VerifierSpec

USUAL = "/logs/verifier"
_WATCH_S = 2.0
_MAX_REWARD_BYTES = 2**20


class Verifier:
    def __init__(
        self, box: Box, spec: VerifierSpec, phase: Phase, collector: Collector, env: Mapping[str, str]
    ) -> None:
        self._box = box
        self._spec = spec
        self._phase = phase
        self._collector = collector
        self._env = env
        # As long as the usual name, so that offsets in a binary stay right.
        self._private = f"/.{secrets.token_hex(6)}"

    async def verify(self, tests: Sequence[Path], scratch: Path) -> Rewards:
        """`tests` are laid over one another in /tests; without any, the image's own are run."""
        staged = Path(tempfile.mkdtemp(dir=scratch)) if tests else None
        redirected = staged is not None and await asyncio.to_thread(_stage, tests, staged, self._private)
        files = await self._run(staged)
        if not files and not redirected:
            # These tests put the path together themselves, so they write where anyone can.
            files = await self._read(USUAL)
            if files and self._spec.environment is None and await self._has_other_writer():
                self._phase.errors.append("A left-over process kept writing a reward; all were stopped")
                await self._box.environment.stop_processes()
                files = await self._run(staged) or await self._read(USUAL)
        return parse_rewards(files)

    async def hide(self) -> None:
        """Removes the tests and their results, before the agent's next step."""
        await self._box.chore(f"rm -rf /tests {self._private}; {_emptied(USUAL)}")

    async def _run(self, staged: Path | None) -> dict[str, bytes]:
        tests = "rm -rf /tests" if staged else "chmod +x /tests/test.sh"
        await self._box.chore(f"{tests} && {_emptied(self._private)} && {_emptied(USUAL)}")
        if staged:
            await self._box.environment.upload(staged, "/tests")
        spec = self._spec
        result = await self._box.run(self._phase, "/tests/test.sh", spec.timeout_s, spec.user, self._env)
        files = await self._read(self._private)
        if result.timed_out:
            raise TimeoutError(f"The verifier ran for more than {spec.timeout_s:g} s")
        return files

    async def _read(self, source: str) -> dict[str, bytes]:
        folder = await self._collector.take(source, USUAL)
        files = [folder / name for name in FILES if (folder / name).is_file()]
        return {f.name: f.read_bytes() if f.stat().st_size <= _MAX_REWARD_BYTES else b"" for f in files}

    async def _has_other_writer(self) -> bool:
        names = " ".join(f"{USUAL}/{name}" for name in FILES)
        await self._box.chore(f"rm -rf {names}")
        await asyncio.sleep(_WATCH_S)
        return bool(await self._box.chore(f"ls -d {names} 2>/dev/null; :"))


def _emptied(folder: str) -> str:
    """A left-over process may be filling the folder while it is removed."""
    return f"{{ rm -rf {folder}; mkdir -p {folder} && chmod 777 {folder}; }}"


def _stage(tests: Sequence[Path], staged: Path, private: str) -> bool:
    """Copies the tests with `private` for the usual folder. Returns whether they name a reward file in it."""
    for folder in tests:
        shutil.copytree(folder, staged, dirs_exist_ok=True, ignore=_dangling)
        # The originals may be read-only, and the script need not be executable.
        for path in [staged, *staged.rglob("*")]:
            path.chmod(path.stat().st_mode | (0o700 if path.name == "test.sh" else 0o600))
    redirected = False
    for path in staged.rglob("*"):
        if path.is_file() and USUAL.encode() in (data := path.read_bytes()):
            path.write_bytes(data.replace(USUAL.encode(), private.encode()))
            redirected |= f"{USUAL}/reward.".encode() in data
    return redirected


def _dangling(folder: str, names: list[str]) -> list[str]:
    """`ignore_dangling_symlinks` would look for a relative link's target from the working folder."""
    return [name for name in names if not Path(folder, name).exists()]
