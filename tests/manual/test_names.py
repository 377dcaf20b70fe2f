"""The commands, options and settings that the manual names exist."""

import re
import shlex
from pathlib import Path

import click
import pytest

from meta_harness.cli import cli

ROOT = Path(__file__).parents[2]
GENERATED = {"api.md", "commands.md", "schema.md", "settings.md"}
PAGES = [
    ROOT / "README.md",
    *(page for page in sorted((ROOT / "docs").glob("*.md")) if page.name not in GENERATED),
    *sorted((ROOT / "data").glob("examples/*/README.md")),
]


def unknown_words(line):
    """The subcommands and options of one command line that `meta-harness` does not have."""
    command, words = cli, iter(shlex.split(line, comments=True))
    for word in words:
        if word in ("|", ">", "&", "&&", "<"):
            break
        if word.startswith("-"):
            options = [each for each in command.params if word in (*each.opts, *each.secondary_opts)]
            if not options:
                yield word
            elif not options[0].is_flag:
                next(words, None)
        elif isinstance(command, click.Group):
            if not (command := command.get_command(click.Context(command), word)):
                yield word
                break
        elif command.name == "lease":  # The rest is another program's.
            break


def settings():
    """The keys of each table, from the reference page, which another test compares with the code."""
    tables = re.findall(
        r"^## `\[+(.*?)\]+`\n(.*?)(?=^## |\Z)", (ROOT / "docs/settings.md").read_text("utf-8"), re.M | re.S
    )
    return {name: set(re.findall(r"^- `(\w+)", body, re.M)) for name, body in tables}


def test_the_check_finds_a_wrong_command_or_option():
    assert list(unknown_words("-C here export patch NAME --merge-not | git apply --3way")) == ["--merge-not"]
    assert list(unknown_words("export tarball")) == ["tarball"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_command_and_setting_exists(page):
    text = page.read_text("utf-8")
    lines = re.findall(
        r"^(?:\$ )?meta-harness (-.*|[a-z]+(?: .*)?)$",
        "\n".join(re.findall(r"^```.*?^```", text, re.M | re.S)),
        re.M,
    )
    lines += [line for line in re.findall(r"`meta-harness ([^`]+)`", text) if "TOOL" not in line]
    assert not [word for line in lines for word in unknown_words(line)]
    known = settings()
    named = re.findall(r"`\[([a-z.]+)\]\s+(\w+)", text)
    assert not [(table, key) for table, key in named if table in known and key not in known[table]]
