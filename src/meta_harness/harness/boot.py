"""The sandbox's first program: reads this package from standard input and starts the supervisor."""

import json
import linecache
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class Importer:
    """Imports modules from sources held in memory."""

    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        return ModuleSpec(name, self, is_package=name.count(".") < 2)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        run_source(self._sources[module.__name__], module)


def run_source(source: str, module: ModuleType, folder: str = "") -> None:
    """Runs the source as the module, so that tracebacks can quote it. Its `__file__` is in `folder`."""
    filename = module.__name__.replace(".", "/") + ".py"
    module.__file__ = os.path.join(folder, filename)
    linecache.cache[filename] = (len(source), None, [f"{line}\n" for line in source.split("\n")], filename)
    exec(compile(source, filename, "exec", dont_inherit=True), vars(module))


def read_block() -> bytearray:
    """The next block of standard input, which follows its length. Reads no further than its end."""
    return _read(int.from_bytes(_read(4)))


def _read(count: int) -> bytearray:
    data = bytearray()
    while len(data) < count:
        data += os.read(0, min(count - len(data), 1 << 18)) or sys.exit(1)
    return data


if __name__ == "__main__":
    sys.meta_path.insert(0, Importer(json.loads(read_block())))
    from meta_harness.harness.supervisor import main

    main()
