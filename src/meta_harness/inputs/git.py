"""Runs git on a user's repository, or on scratch files."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from meta_harness.errors import InputError, MetaHarnessError

# These would point git at another repository than the one that it runs in.
_LOCATIONS = ("DIR", "WORK_TREE", "INDEX_FILE", "OBJECT_DIRECTORY", "COMMON_DIR", "NAMESPACE", "PREFIX")
# Each of these would write to the repository, run its programs, or leave files out.
_SETTINGS = ("fsmonitor=false", "splitIndex=false", "sparseCheckout=false", f"hooksPath={os.devnull}")


@dataclass(frozen=True)
class Git:
    """Runs git in a folder, with no hooks."""

    folder: Path
    own: bool = False
    """Whether it is a scratch folder, where the user's settings must change nothing."""

    def attempt(
        self, *words: str, stdin: bytes = b"", **variables: str
    ) -> subprocess.CompletedProcess[bytes]:
        dropped = ("GIT_",) if self.own else tuple(f"GIT_{name}" for name in _LOCATIONS)
        variables = {
            name: text for name, text in os.environ.items() if not name.startswith(dropped)
        } | variables
        settings = list(_SETTINGS)
        if self.own:
            variables |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
            settings.append(f"attributesFile={os.devnull}")
        options = [part for each in settings for part in ("-c", f"core.{each}")]
        command = ["git", "-C", str(self.folder), "--no-optional-locks", *options, *words]
        try:
            return subprocess.run(command, input=stdin, env=variables, capture_output=True, check=False)
        except FileNotFoundError:
            raise InputError("This needs `git`. Install it.") from None

    def run(self, *words: str, stdin: bytes = b"", **variables: str) -> bytes:
        done = self.attempt(*words, stdin=stdin, **variables)
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip()
            raise MetaHarnessError(f"`git {words[0]}` failed in {self.folder}: {reason}")
        return done.stdout

    def line(self, *words: str, stdin: bytes = b"", **variables: str) -> str:
        return os.fsdecode(self.run(*words, stdin=stdin, **variables)).removesuffix("\n")

    def ask(self, *words: str) -> str | None:
        """None if git says no."""
        done = self.attempt(*words)
        return None if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")
