"""Seeds `random` without importing it. Once imported, it reseeds itself at each fork, which is slow."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_LIBRARY = os.path.dirname(os.__file__)
_chosen = [0]


class _SeedingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        module.seed(_chosen[0])

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "random" and (spec := PathFinder.find_spec(name, [_LIBRARY])) and spec.origin:
            spec.loader = cls(name, spec.origin)
            return spec
        return None


def install() -> None:
    sys.meta_path.insert(0, _SeedingLoader)


def seed(number: int) -> None:
    """Takes effect now, or else when `random` is first imported."""
    if random := sys.modules.get("random"):
        random.seed(number)
    else:
        _chosen[0] = number
