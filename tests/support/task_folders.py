"""Task folders on disk."""

from meta_harness.core.resources import resource

BUNDLED = sorted(path.parent for path in resource("data", "examples", "terminal").glob("*/*/task.toml"))
_PLAIN = {"instruction.md": "Do it.\n", "environment/Dockerfile": "FROM scratch\n", "tests/test.sh": "true\n"}


def task_folder(folder, toml="", files=None):
    """A valid task with this `task.toml`. `files` adds or replaces files; None for a text leaves one out."""
    for name, text in {**_PLAIN, "task.toml": toml, **(files or {})}.items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder
