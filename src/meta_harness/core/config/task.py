"""The tables that define the task: `[task]`, `[datasets.NAME]`, `[app]`, `[corpus]` and the domains'."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from meta_harness.core.config.model import ModelConfig, Section, VariableName
from meta_harness.core.media import Files


class ReadingConfig(Section):
    """How to turn a file into inputs and labels."""

    input: str | tuple[str, ...] | None = None
    """The input column, or several; `meta.text` and `answers.0` reach into one. Default: guessed."""
    label: str | None = None
    """The label column, or `reply` for the last assistant turn of a chat. Default: guessed."""
    label_separator: str | None = Field(default=None, min_length=1)
    """What stands between labels where a row has several."""
    label_prefix: str = ""
    """Fixed text before every label cell, which is removed."""
    encoding: str | None = None
    """The encoding of text files, such as `cp1252` or `gb18030`. Default: UTF-8 or UTF-16."""
    sheet: str | None = None
    """The sheet of a workbook, or the key of a JSON document. Default: the only one, or the split's."""
    header: bool | None = None
    """Whether the first row names the columns, or they are `column_1` and so on. Default: detected."""
    file_inputs: Literal[False] | None = None
    """`false` keeps an input column of paths as text. Default: its images and PDFs are the inputs."""
    _found_files: Files | None = PrivateAttr(default=None)
    _split: str | None = PrivateAttr(default=None)
    _is_for_app: bool = PrivateAttr(default=False)
    _is_for_prompt: bool = PrivateAttr(default=False)
    _is_for_init: bool = PrivateAttr(default=False)

    @property
    def split(self) -> str | None:
        """The split being read, which picks its table out of a file that has several."""
        return self._split

    def for_split(self, split: str) -> Self:
        copy = self.model_copy()
        copy._split = split
        return copy

    @property
    def found_files(self) -> Files | None:
        """Takes the images and PDFs that are read with these settings. Without it, a path stays text."""
        return self._found_files

    def gathering(self, files: Files) -> Self:
        copy = self.model_copy()
        copy._found_files = files
        return copy

    @property
    def is_for_app(self) -> bool:
        """Whether several input columns become a JSON object, and not lines of `name: cell`."""
        return self._is_for_app

    @property
    def is_for_prompt(self) -> bool:
        """Whether the app is one prompt, which takes a chat as text."""
        return self._is_for_prompt

    def for_app(self, *, is_prompt: bool = False) -> Self:
        copy = self.model_copy()
        copy._is_for_app, copy._is_for_prompt = True, is_prompt
        return copy

    @property
    def is_for_init(self) -> bool:
        """Whether the rows are being copied into a new workspace, where numbered classes get their names."""
        return self._is_for_init

    def for_init(self) -> Self:
        copy = self.model_copy()
        copy._is_for_init = True
        return copy


class DatasetConfig(ReadingConfig):
    """Where one dataset's splits are, and how to read them. Paths are relative to the workspace."""

    train: str | None = None
    """Rows that a harness learns from."""
    search: str
    """Rows that candidates are scored on. The proposer sees their traces."""
    test: str | None = None
    """Rows for the sealed test. The proposer never sees them."""
    ood: tuple[str, ...] = ()
    """Out-of-distribution files, scored beside the sealed test, which they can veto."""
    labels: tuple[str, ...] = ()
    """Labels to offer besides those of the train split."""


class TaskConfig(DatasetConfig):
    """The task, and its main dataset."""

    domain: str = "classification"
    """How a trial runs and is scored."""
    description: str = ""
    """What the task is, in your words. Harnesses and the proposer see it."""
    learning: Literal["labels", "online"] = "labels"
    """`online` has every harness predict each train row before it sees the label."""


class AppConfig(Section):
    """Your own program, as the one seed, `baseline`. Set one of `entry`, `command` and `prompt`."""

    root: str = "."
    """Its git repository or folder, relative to the workspace. Only `export branch` writes to it."""
    repository: str | None = Field(default=None, min_length=1)
    """What a [worker](remote.md) clones: `URL`, `URL#BRANCH` or `URL#BRANCH:FOLDER`. Default: nothing."""
    entry: str | None = Field(default=None, pattern=r"^[\w.]+:[\w.]+$")
    """A function, plain or async, as `MODULE:FUNCTION`. It takes an input and returns the result."""
    command: tuple[str, ...] = ()
    """A program that reads `{"input": …}` on standard input, and prints JSON as its last line."""
    prompt: str | None = None
    """A prompt file below `root`, with `{column}` fields. It is then the whole app."""
    python: str | None = None
    """An interpreter that has the app's dependencies. Default: they are installed from its own files."""
    editable: tuple[str, ...] | None = None
    """Patterns of the files that a proposal may change. Default: source and prompts, but no tests or data."""
    exclude: tuple[str, ...] = ()
    """Patterns of further files to leave out, beside those that git ignores and those that hold secrets."""
    check: tuple[str, ...] = ()
    """A command that every proposal must pass, such as the app's tests."""
    hosts: tuple[Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]+:[0-9]{1,5}$")], ...] = ()
    """Services that the app may reach, each as `HOST:PORT`. It reaches no others."""
    env: dict[VariableName, str] = Field(default_factory=dict)
    """Variables for the app. `$NAME` is this machine's or the gateway's, such as `$OPENAI_BASE_URL`."""
    fork: bool = True
    """Whether to import `entry` once and fork each trial from that, where nothing shows it to be unsafe."""

    @model_validator(mode="after")
    def _one_way_in(self) -> Self:
        if sum(map(bool, (self.entry, self.command, self.prompt))) != 1:
            raise ValueError("set one of `entry`, `command` and `prompt`")
        if re.match(r"(?i)https?://[^/]*@|\w+://[^/@]*:[^/]*@", self.repository or ""):
            raise ValueError("take the login out of `repository`, and give it to git on the worker")
        return self


class CorpusConfig(Section):
    """What `self.corpus` searches, and what `self.embed` runs. Paths are relative to the workspace."""

    folder: str | None = Field(default=None, min_length=1)
    """A folder of Markdown, text, HTML and PDF files, [each a document](documents.md)."""
    exclude: tuple[str, ...] | None = None
    """Patterns of files below `folder` to leave out, as in `.gitignore`."""
    source: str | None = Field(default=None, min_length=1)
    """The column of the task's rows that names the documents that hold each answer."""
    files: tuple[str, ...] = ()
    """Or files with a document a row, in any format of datasets. Default: each dataset's train split."""
    solved: bool | None = None
    """Whether to drop documents that repeat a held-out input. Default: `files` with `label`, or in math."""
    text: str | tuple[str, ...] = "text"
    """The column of those files that is searched, or several."""
    label: str | None = None
    """The column that holds a document's label or solution, if there is one."""
    metadata: tuple[str, ...] = ()
    """Further columns, which a harness is given and can filter on."""
    encoding: str | None = None
    """The encoding of text files, such as `cp1252` or `gb18030`. Default: UTF-8 or UTF-16."""
    sheet: str | None = None
    """The sheet of a workbook. Default: the only one that has the columns."""
    embedding_model: str = "Xenova/all-MiniLM-L6-v2"
    """A Hugging Face name or a folder, with `onnx/model.onnx` and `tokenizer.json`. Pooled by the mean."""

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.folder and (self.files or self.label or self.metadata or self.sheet or self.text != "text"):
            raise ValueError("with `folder`, leave out `files` and the settings for their columns")
        if self.exclude and not self.folder:
            raise ValueError("`exclude` has no effect without `folder`")
        if self.is_train and (self.source or self.solved is not None):
            raise ValueError("`source` and `solved` need `folder` or `files`")
        return self

    @property
    def is_train(self) -> bool:
        """Whether the documents are the train rows."""
        return not (self.folder or self.files)

    @property
    def is_traced(self) -> bool:
        """Whether the host looks for the documents in each trial's prompts."""
        return bool(self.folder or self.source)


_SCORER_SETTINGS = {
    **dict.fromkeys(("fields", "ordered", "day_first"), ("json_fields",)),
    **dict.fromkeys(("rel_tol", "abs_tol"), ("numeric", "json_fields")),
    **dict.fromkeys(("database", "database_column"), ("sql",)),
    "tests": ("unit_tests",),
    **dict.fromkeys(("rubric", "judge"), ("judge",)),
}


class UserConfig(Section):
    """Makes each sample a [conversation](agents.md#conversations), whose first message is its input."""

    instructions: str | None = None
    """The column that tells a model how to play the user. Candidates and the proposer never see it."""
    turns: str | None = None
    """The column with the user's later messages, as a JSON list of texts."""
    max_turns: int = Field(default=10, ge=1, le=200)
    """Replies of the candidate after which a model's conversation is cut off, and scored as it stands."""
    model: ModelConfig | None = None
    """The model that plays the user. Default: `[model]`."""

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if not (self.instructions or self.turns):
            raise ValueError("name a column as `instructions`, for a model to play the user, or as `turns`")
        if self.model and not self.instructions:
            raise ValueError("`model` has no effect without `instructions`")
        return self


class CustomConfig(Section):
    """The scorer and the tools of the `custom` domain. Paths are relative to the workspace."""

    scorer: str = "exact"
    """A [built-in scorer](custom.md#scorers), or your own as `FILE.py:FUNCTION`, run unconfined."""
    tools: tuple[Annotated[str, Field(pattern=r"^.+\.py:[A-Za-z0-9_]{1,64}$")], ...] = Field(
        default=(), max_length=128
    )
    """Functions that a harness may call, each as `FILE.py:FUNCTION`. They run unconfined."""
    environment: str | None = Field(default=None, pattern=r"^.+\.py:\w+$")
    """A [class](agents.md), as `FILE.py:CLASS`, built for each trial. Its public methods are tools."""
    user: UserConfig | None = None
    """The other side of a conversation."""
    files: tuple[str, ...] = ()
    """Files or folders that the scorer or the tools read. Results belong to them, and they are hidden."""
    timeout_s: float = Field(default=60, gt=0, le=86_400)
    """Seconds for one call of the scorer or of a tool."""
    workers: int = Field(default=2, ge=1, le=64)
    """Calls of the scorer and the tools that run at once."""
    fields: tuple[str, ...] = ()
    """For `json_fields`: what to compare, such as `total` or `items[].price`. Default: all of the label."""
    ordered: tuple[str, ...] = ()
    """For `json_fields`: the lists whose order counts, such as `steps` or `items[].box`."""
    day_first: bool | None = None
    """For `json_fields`: whether 03/04/2025 is in April. Unset, such a date matches only its like."""
    rel_tol: float = Field(default=1e-6, ge=0)
    """For `numeric`, and for `json_fields` if set: the error allowed, as a share of the label."""
    abs_tol: float = Field(default=0, ge=0)
    """For `numeric` and `json_fields`: the error allowed, whatever the label."""
    tests: str | None = None
    """For `unit_tests`: their column. Default: `tests`, `test` or `test_list`, or else the label."""
    database: str | None = None
    """For `sql`: a SQLite file, a `.duckdb` file or a `.sql` script. `{COLUMN}` stands for a row's cell."""
    database_column: str | None = None
    """For `sql`: the column whose SQLite statements make each row's database."""
    code_timeout_s: int = Field(default=10, ge=1, le=3600)
    """Seconds of processor time for code that a scorer runs. Code that waits gets four times as long."""
    code_memory_mb: int = Field(default=1024, ge=64)
    """Memory for code that a scorer runs."""
    rubric: str = ""
    """For `judge`: what makes an answer good."""
    judge: ModelConfig | None = None
    """For `judge`: the model that grades. Default: `[model]`."""

    @model_validator(mode="before")
    @classmethod
    def _exact_fields(cls, given: object) -> object:
        """A millionth would pass a wrong cent of a large total, or a wrong digit of an account number."""
        if isinstance(given, dict) and given.get("scorer") == "json_fields":
            return {"rel_tol": 0, **given}
        return given

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        file, _, function = self.scorer.rpartition(":")
        if self.own_scorer and not (file.endswith(".py") and function.isidentifier()):
            raise ValueError("`scorer` is a built-in scorer's name, or FILE.py:FUNCTION")
        if self.scorer == "judge" and not self.rubric.strip():
            raise ValueError('scorer "judge" needs a `rubric`')
        if self.database and self.database_column:
            raise ValueError("set only one of `database` and `database_column`")
        for key, owners in _SCORER_SETTINGS.items():
            if key in self.model_fields_set and self.scorer not in owners:
                names = " or ".join(f'"{owner}"' for owner in owners)
                raise ValueError(f"`{key}` has no effect unless `scorer` is {names}")
        if len({tool.rpartition(":")[2] for tool in self.tools}) < len(self.tools):
            raise ValueError("two of `tools` have the same name")
        return self

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def own_scorer(self) -> str | None:
        return None if self.scorer.isidentifier() else self.scorer


class TerminalConfig(Section):
    """How the tasks of the `terminal` domain run."""

    concurrency: int = Field(default=4, ge=1, le=256)
    """Trials at once. Each holds a container with the CPUs and memory that its task asks for."""
    agent_timeout_s: float = Field(default=3600, gt=0)
    """Seconds for an agent whose task sets no timeout. Waiting on the provider's limits is not counted."""
    command_timeout_s: float = Field(default=120, gt=0)
    """Seconds for a shell command, unless the harness asks for another time."""
    max_requests: int = Field(default=10_000, ge=1)
    """Model calls and shell commands for one instruction. `[sandbox] max_requests` replaces it, if set."""
    host_variables: tuple[VariableName, ...] = ()
    """Variables of this machine that a task may read as `${NAME}`. Their values are masked in records."""
    env: dict[VariableName, str] = Field(default_factory=dict)
    """Variables for every container. A task's own come first. A value may be `${NAME}`."""
    waive: tuple[Literal["cpus", "memory", "storage", "skills", "mcp"], ...] = ()
    """Needs of a task to go without, instead of skipping it. Each trial records what it went without."""
    build_args: dict[VariableName, str] = Field(default_factory=dict)
    """Arguments for every Dockerfile. Images keep them in their history, so they may hold no secret."""
    network: str | None = None
    """The Docker network through which tasks reach the outside. Default: the engine's own bridge."""
    reward: str | None = Field(default=None, min_length=1)
    """Which of a verifier's named rewards is the score. Default: the one named `reward`, or their mean."""
    verifier_feedback: bool = False
    """Show the proposer the end of the verifier's output. It often quotes the tests and their answers."""
    hooks: tuple[Annotated[str, Field(pattern=r"^.+\.py:\w+$")], ...] = ()
    """Functions to call as each phase starts, prints and ends, as `FILE.py:NAME`. They run unconfined."""
