"""The files behind a workspace's scorer and tools, found without running any."""

import hashlib
import sys
from contextlib import suppress
from importlib import metadata
from modulefinder import ModuleFinder
from pathlib import Path

from meta_harness.core.config.task import CustomConfig
from meta_harness.errors import InputError


class Sources:
    """The files, and their contents as first seen. `packages` has the version of each that they import."""

    def __init__(self, root: Path, config: CustomConfig) -> None:
        self.paths, imported = _find(root, config)
        self.packages = _versions(imported - sys.stdlib_module_names - {"meta_harness"})
        self.contents = _contents(self.paths)

    def unchanged(self) -> bool:
        return self.contents == _contents(self.paths)


def _find(root: Path, config: CustomConfig) -> tuple[list[Path], set[str]]:
    """The named scripts, the modules that they import from their own folders, and `files`; other imports."""
    references = filter(None, (config.own_scorer, *config.tools))
    scripts = sorted({root / reference.rpartition(":")[0] for reference in references})
    found = {*scripts, *(root / name for name in config.files)}
    for path in sorted(found):
        if not path.exists():
            raise InputError(f"{path} does not exist. Write it, or mend [custom].")
    imported: set[str] = set()
    for script in scripts:
        finder = ModuleFinder([str(each.parent) for each in scripts])
        # What cannot be compiled is reported, with its line, when it is run.
        with suppress(SyntaxError, ValueError, ImportError, AttributeError):
            finder.run_script(str(script))
        found |= {Path(file) for module in finder.modules.values() if (file := vars(module)["__file__"])}
        imported |= {name.partition(".")[0] for name in finder.badmodules}
    return sorted(found), imported


def _versions(modules: set[str]) -> dict[str, str]:
    providers = metadata.packages_distributions() if modules else {}
    return {name: metadata.version(name) for module in modules for name in providers.get(module, ())}


def _contents(paths: list[Path]) -> list[tuple[str, str]]:
    """The name and digest of each file, those within folders too."""
    found = []
    for path in paths:
        for file in (path, *sorted(path.rglob("*"))):
            if file.is_file() and "__pycache__" not in file.parts:
                with file.open("rb") as stream:
                    digest = hashlib.file_digest(stream, "sha256").hexdigest()
                found.append((str(file.relative_to(path.parent)), digest))
    return found
