"""`meta-harness init`."""

import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import click

from meta_harness.errors import InputError

if TYPE_CHECKING:
    from meta_harness.scaffold import Created

_FILE: dict[str, Any] = {"type": click.Path(path_type=Path), "metavar": "FILE"}
_DATA: dict[str, Any] = {"metavar": "SOURCE"}
_SIZE: dict[str, Any] = {"type": click.IntRange(min=1), "metavar": "N"}
_READING = ("input", "label", "label_separator", "label_prefix", "encoding", "sheet", "header")
_SCORING = ("scorer", "rubric", "database", "domain")
_APP = ("app", "entry", "command", "python", "check", "prompt")


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--data", **_DATA, help="Rows to split: a file, a folder, a URL or hf://datasets/OWNER/NAME.")
@click.option("--train", **_DATA, help="Rows to learn from. Without --search, it gives that split too.")
@click.option("--search", **_DATA, help="Rows to score candidates on.")
@click.option("--test", **_DATA, help="Rows for the sealed test.")
@click.option("--subset", metavar="NAME", help="The subset (configuration) of a Hugging Face dataset.")
@click.option(
    "--tasks",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="Terminal tasks in Harbor's format instead, half for search and half for the test.",
)
@click.option("--example", metavar="NAME", help="An example task instead, such as tickets.")
@click.option(
    "--domain",
    type=click.Choice(["classification", "math", "custom"]),
    help="The kind of task. Default: classification, or custom for --scorer and for chats of free text.",
)
@click.option("--scorer", metavar="NAME", help="A built-in scorer, or your own as FILE.py:FUNCTION.")
@click.option("--database", **_FILE, help="For --scorer sql: a SQLite or DuckDB file, or a .sql script.")
@click.option("--rubric", help="For --scorer judge: what makes an answer good.")
@click.option(
    "--app", type=click.Path(path_type=Path), metavar="ROOT", help="Your app's repository or folder."
)
@click.option("--entry", metavar="MODULE:FUNCTION", help="The app's function that takes an input.")
@click.option("--command", metavar="COMMAND", help="Or a program that does, such as 'node run.js'.")
@click.option("--python", metavar="PATH", help="An interpreter that has the app's dependencies.")
@click.option("--check", metavar="COMMAND", help="What every proposal must pass, such as 'pytest -q'.")
@click.option("--prompt", **_FILE, help="One prompt to improve, with {column} fields, instead of an app.")
@click.option(
    "--corpus",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="Markdown, text, HTML and PDF files to answer from. The domain is then custom.",
)
@click.option("--source", metavar="COL", help="The column that names the document with each answer.")
@click.option("--corpus-exclude", metavar="PATTERN", multiple=True, help="Documents to leave out.")
@click.option("--corpus-encoding", metavar="NAME", help="The encoding of all its text files. Default: UTF-8.")
@click.option("--input", metavar="COL", multiple=True, help="The input column. Repeat it for several.")
@click.option("--label", metavar="COL", help="The label column.")
@click.option("--label-separator", help="What stands between labels where a row has several.")
@click.option("--label-prefix", help="Fixed text before every label cell, which is removed.")
@click.option("--encoding", help="The encoding of text files, such as cp1252. Default: UTF-8 or UTF-16.")
@click.option("--sheet", help="The sheet of a workbook, or the key of a JSON document.")
@click.option(
    "--header/--no-header", default=None, help="Whether the first row names the columns. Default: detected."
)
@click.option("--text-inputs", is_flag=True, help="Keep an input column of paths to images or PDFs as text.")
@click.option("--skip-incomplete", is_flag=True, help="Leave out rows with an empty input or label.")
@click.option("--description", default="", help="What the task is, in your words.")
@click.option("--train-size", **_SIZE, help="Inputs to keep in train. Default: all that are left.")
@click.option(
    "--search-size", **_SIZE, help="Inputs in the search split. Default: 20% (35% for an app), at most 300."
)
@click.option(
    "--test-size", **_SIZE, help="Inputs in the test split. Default: 25% (45% for an app), at most 1,000."
)
@click.option("--seed", type=click.IntRange(0, 2**32), metavar="N", default=0, help="The seed of the split.")
def init(directory: Path, example: str | None, description: str, **options: Any) -> None:
    """Make a workspace from your data, with your app or prompt if you have one, or from an example."""
    files = {name: options[name] for name in ("data", "train", "search", "test") if options[name]}
    reading = {name: options[name] for name in _READING if options[name] not in (None, "", ())}
    reading |= {"file_inputs": False} if options["text_inputs"] else {}
    app = {name: options[name] for name in _APP if options[name]}
    corpus = [options[name] for name in ("corpus", "source", "corpus_exclude", "corpus_encoding")]
    if any(corpus) and not options["corpus"]:
        raise InputError("--source and the other options for documents need --corpus FOLDER.")
    if options["source"] and options["domain"] not in (None, "custom"):
        raise InputError("--source needs the custom domain. Leave out --domain.")
    if example and (any(corpus) or files or reading or app or any(map(options.get, (*_SCORING, "subset")))):
        raise InputError("--example brings its own files and columns. Leave out the options for yours.")
    tasks = options["tasks"]
    if tasks and (example or any(corpus) or files or reading or any(map(options.get, (*_SCORING, "subset")))):
        raise InputError("--tasks are the data, and have their own tests. Leave out the options for rows.")
    if "data" in files:
        if len(files) > 1:
            raise InputError("--data is split three ways. To give a split its own file, use --train instead.")
        files = {"train": files["data"]}
    if not (example or tasks or "train" in files or "search" in files):
        raise InputError("Give --data SOURCE, or --train, --search and --test files, or --example tickets.")

    from meta_harness.core.config.task import ReadingConfig
    from meta_harness.inputs.datasets.remote import is_remote
    from meta_harness.inputs.datasets.split import Sizes
    from meta_harness.scaffold import create_workspace, refuse_overwrite
    from meta_harness.scaffold.app import NewApp
    from meta_harness.scaffold.documents import NewCorpus
    from meta_harness.scaffold.examples import create_example
    from meta_harness.scaffold.settings import is_paid
    from meta_harness.scaffold.terminal import create_for_tasks

    sizes = Sizes(options["train_size"], options["search_size"], options["test_size"], options["seed"])
    if example:
        created = create_example(directory, example, free=False, sizes=sizes, description=description)
    elif tasks:
        agent = NewApp.of(directory, (), **app) if app else None
        created = create_for_tasks(directory, tasks, sizes, description, is_paid(free=False), agent)
    else:
        refuse_overwrite(directory)
        scorer = _scorer_settings(directory, *(options[name] for name in _SCORING))
        with _fetched(files, options["subset"]) as (paths, credit, notes):
            created = create_workspace(
                directory,
                paths,
                ReadingConfig(**reading),
                sizes,
                description=description,
                skip_incomplete=options["skip_incomplete"],
                credit=credit,
                domain=options["domain"] or ("custom" if scorer or options["corpus"] else None),
                scorer=scorer,
                downloads=[paths[split].parent for split in files if is_remote(files[split])],
                app=NewApp.of(directory, paths.values(), **app) if app else None,
                corpus=NewCorpus(*corpus) if options["corpus"] else None,
            )
        created = replace(created, notes=(*notes, *created.notes))
    _report(created)


@contextmanager
def _fetched(sources: dict[str, str], subset: str | None) -> Iterator[tuple[dict[str, Path], str, list[str]]]:
    """Each source as a path, for as long as this lasts; and the credit and notes of those that are remote."""
    from meta_harness.inputs.datasets.remote import fetch, is_on_hub, is_remote

    if subset and not any(map(is_on_hub, sources.values())):
        raise InputError("--subset is for a Hugging Face dataset, given as hf://datasets/OWNER/NAME.")
    with ExitStack() as stack:
        folders = {
            source: stack.enter_context(TemporaryDirectory(prefix="meta-harness-"))
            for source in dict.fromkeys(filter(is_remote, sources.values()))
        }
        found = {source: fetch(source, Path(folder), subset) for source, folder in folders.items()}

        def shortened(text: str) -> str:
            for folder in folders.values():
                text = text.replace(f"{folder}/", "")
            return text

        paths = {split: found[each].path if each in found else Path(each) for split, each in sources.items()}
        credit = "\n".join(each.credit for each in found.values())
        try:
            yield paths, credit, [note for each in found.values() for note in each.notes]
        except InputError as error:
            raise InputError(shortened(str(error))) from None


def _scorer_settings(
    root: Path, name: str | None, rubric: str | None, database: Path | None, domain: str | None
) -> dict[str, str]:
    """The checked settings of `[custom]`. A file of your own stays where it is."""
    from meta_harness.domains.custom.scorers import SCORERS

    if (name == "judge") != bool(rubric and rubric.strip()):
        raise InputError("--scorer judge and --rubric go together. Give both or neither.")
    if database and not (name == "sql" and database.is_file()):
        raise InputError("--database is a file that exists, and goes with --scorer sql.")
    if name and domain not in (None, "custom"):
        raise InputError(f"The {domain} domain has a scorer of its own. Leave out --domain or --scorer.")
    if name and name not in (built_in := [*SCORERS, "judge"]):
        file, _, function = name.rpartition(":")
        if not (file.endswith(".py") and function.isidentifier()):
            raise InputError(f"--scorer is one of {', '.join(built_in)}, or FILE.py:FUNCTION.")
        if not os.path.isfile(file):
            raise InputError(f"The scorer {file} is not a file. Check the path.")
        name = f"{os.path.relpath(Path(file).resolve(), root.resolve())}:{function}"
    path = os.path.relpath(database.resolve(), root.resolve()) if database else None
    given = {"scorer": name, "rubric": rubric, "database": path}
    return {key: value for key, value in given.items() if value}


def _report(created: "Created") -> None:
    from meta_harness.core.config import CONFIG_NAME, load_config
    from meta_harness.inputs.datasets.columns import input_names

    config = load_config(created.root)
    rows = ", ".join(f"{count:,} {name}" for name, count in created.rows.items())
    if not rows:
        click.echo(f"Made {created.root}.")
    elif config.task.domain == "terminal":
        click.echo(f"Made {created.root}: {rows} tasks.")
    else:
        labels = f"; {created.labels:,} labels" if config.task.domain == "classification" else ""
        click.echo(f"Made {created.root}: {rows} rows{labels}.")
        inputs = ", ".join(map(repr, input_names(config.task)))
        click.echo(f"Input: {inputs}. Label: {repr(config.task.label) if config.task.label else 'none'}.")
    if config.app and not config.app.prompt and len(input_names(config.task)) > 1:
        click.echo("The app gets these columns as one object. To choose others, give --input.")
    for note in created.notes:
        click.echo(f"Note: {note}")
    if len(config.all_models()) > 1 or (config.app and config.model.provider != "local"):
        click.echo(
            f"It calls {', '.join(each.name for each in config.all_models().values())}, and the proposer is "
            f"{config.proposer.model if created.paid else 'rule-based'}. "
            f"A run spends at most ${config.budget.usd:g}."
        )
    elif created.paid:
        click.echo(
            f"{(config.proposer.provider or 'anthropic').upper()}_API_KEY is set, so the model is "
            f"{config.model.name} and the proposer is {config.proposer.model}. "
            f"Both cost money: at most ${config.budget.usd:g} a run."
        )
    else:
        click.echo(
            "No key for Anthropic or OpenAI is set, so it uses the free pair: "
            "a small local model and the rule-based proposer."
        )
    click.echo(f"Change any of this in {created.root / CONFIG_NAME}. Next:\n")
    for step in ("eval baseline", "search") if config.app else ("search",):
        click.echo(f"  meta-harness -C {shlex.quote(str(created.root))} {step}")
