"""The sandbox's first program: reads this package from standard input and starts the supervisor."""

import json
import linecache
import marshal
import os
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

PYTHON = f"{sys.implementation.cache_tag} {sys.version_info.releaselevel}\n".encode()
"""The same for Pythons that can run each other's bytecode."""


class Importer:
    """Imports modules from sources held in memory. The host's bytecode spares compiling them, if it fits."""

    def __init__(self, sources: dict[str, str], bytecode: bytearray) -> None:
        self._sources = sources
        self._codes = marshal.loads(bytecode[len(PYTHON) :]) if bytecode.startswith(PYTHON) else {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        return ModuleSpec(name, self, is_package=name.count(".") < 2)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        code = self._codes.pop(module.__name__, None)
        run_source(self._sources[module.__name__], module, code=code and marshal.loads(code))


def file_name(module: str) -> str:
    return module.replace(".", "/") + ".py"


def run_source(source: str, module: ModuleType, folder: str = "", code: CodeType | None = None) -> None:
    """Runs the source as the module, so that tracebacks can quote it. Its `__file__` is in `folder`."""
    filename = file_name(module.__name__)
    module.__file__ = os.path.join(folder, filename)
    linecache.cache[filename] = (len(source), None, [f"{line}\n" for line in source.split("\n")], filename)
    exec(code or compile(source, filename, "exec", dont_inherit=True), vars(module))


def read_block() -> bytearray:
    """The next block of standard input, which follows its length. Reads no further than its end."""
    return _read(int.from_bytes(_read(4)))


def _read(count: int) -> bytearray:
    data = bytearray()
    while len(data) < count:
        data += os.read(0, min(count - len(data), 1 << 18)) or sys.exit(1)
    return data


if __name__ == "__main__":
    sys.meta_path.insert(0, Importer(json.loads(read_block()), read_block()))
    from meta_harness.harness.supervisor import main

    main()
