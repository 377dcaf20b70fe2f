"""What a proposer is told: the common rules, its domain's, and the workspace's own."""

from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from meta_harness.core.config import Config
from meta_harness.errors import InputError
from meta_harness.inputs.datasets.columns import input_names
from meta_harness.proposer.toolkit import signatures

if TYPE_CHECKING:
    from jinja2 import Template

WORKSPACE_INSTRUCTIONS = "instructions.md"
MAX_WORKSPACE_BYTES = 100_000


class Instructed(Protocol):
    """A domain, as far as instructions go."""

    @property
    def instructions(self) -> Path: ...


def render(config: Config, root: Path, domain: Instructed, *, has_files: bool = False) -> str:
    """The whole text, the same in every iteration so that it can be cached.

    The common and the domain's files are Jinja templates, marked with `<% %>` and `<%= %>` so that JSON and
    LaTeX pass through. The workspace's file is plain text.
    """
    common = files("meta_harness.proposer") / "prompts" / "common.md"
    parts = [
        _template(file.read_text(encoding="utf-8")).render(
            config=config,
            domain=domain,
            traces=config.proposer.sees_traces,
            summaries=config.proposer.sees_summaries,
            has_files=has_files,
            history=config.proposer.history,
            columns=input_names(config.task),
            signatures=signatures,
        )
        for file in (common, domain.instructions)
    ]
    if own := _workspace_text(root / WORKSPACE_INSTRUCTIONS):
        parts.append(f"# From the owner of this task\n\n{own}")
    return "\n\n".join(part.strip() for part in parts) + "\n"


@cache
def _template(text: str) -> "Template":
    import jinja2

    environment = jinja2.Environment(
        block_start_string="<%",
        block_end_string="%>",
        variable_start_string="<%=",
        variable_end_string="%>",
        comment_start_string="<%#",
        comment_end_string="%>",
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.from_string(text)


def _workspace_text(path: Path) -> str:
    if not path.is_file():
        return ""
    if path.stat().st_size > MAX_WORKSPACE_BYTES:
        raise InputError(
            f"{path} is over {MAX_WORKSPACE_BYTES:,} bytes, and is sent with every call. Shorten it."
        )
    try:
        return path.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
