"""Reads and validates `meta-harness.toml`."""

import tomllib
from pathlib import Path

from pydantic import Field, ValidationError

from meta_harness.core.config.model import AGENT_KINDS, BudgetConfig, ModelConfig, ProposerConfig, Section
from meta_harness.core.config.outside import use_copies
from meta_harness.core.config.search import (
    ClusterConfig,
    LimitsConfig,
    ObjectiveConfig,
    SandboxConfig,
    ScheduleConfig,
    SearchConfig,
    ServeConfig,
    StoreConfig,
)
from meta_harness.core.config.task import (
    AppConfig,
    CorpusConfig,
    CustomConfig,
    DatasetConfig,
    TaskConfig,
    TerminalConfig,
)
from meta_harness.core.validation import problems
from meta_harness.errors import InputError
from meta_harness.records import MAIN_DATASET

CONFIG_NAME = "meta-harness.toml"


class Config(Section):
    """A workspace's settings."""

    task: TaskConfig
    datasets: dict[str, DatasetConfig] = Field(default_factory=dict)
    app: AppConfig | None = None
    corpus: CorpusConfig = Field(default_factory=CorpusConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    models: dict[str, ModelConfig] = Field(default_factory=dict)
    """A further model. An app picks it by its `name`, and a harness by `self.model(prompt, model="NAME")`."""
    proposer: ProposerConfig = Field(default_factory=ProposerConfig)
    search: SearchConfig = Field(default_factory=SearchConfig)
    objective: ObjectiveConfig = Field(default_factory=ObjectiveConfig)
    limits: LimitsConfig = Field(default_factory=LimitsConfig)
    sandbox: SandboxConfig = Field(default_factory=SandboxConfig)
    cluster: ClusterConfig = Field(default_factory=ClusterConfig)
    budget: BudgetConfig = Field(default_factory=BudgetConfig)
    schedule: ScheduleConfig = Field(default_factory=ScheduleConfig)
    serve: ServeConfig = Field(default_factory=ServeConfig)
    store: StoreConfig = Field(default_factory=StoreConfig)
    terminal: TerminalConfig = Field(default_factory=TerminalConfig)
    custom: CustomConfig = Field(default_factory=CustomConfig)
    transfer: dict[str, ModelConfig] = Field(default_factory=dict)
    """A further model for `meta-harness transfer` to score candidates under."""

    def all_models(self) -> dict[str, ModelConfig]:
        """The models that a candidate may call, by their tables."""
        return {"model": self.model} | {f"models.{name}": model for name, model in self.models.items()}

    @property
    def batches_proposer(self) -> bool:
        """A provider stores what is batched, so `[model] batches` speaks only for its own account."""
        proposer = self.proposer
        account = {"provider", "base_url", "api_key_env", "workspace_id", "headers", "query"}
        if proposer.kind not in AGENT_KINDS:
            return False
        if proposer.batches is not None or not self.model.batches:
            return bool(proposer.batches)
        return proposer.agent_model().model_dump(include=account) == self.model.model_dump(include=account)

    def metric_name(self, metric: str | None = None) -> str:
        """A metric as it is shown, by default the objective's. A mean of partial scores is no accuracy."""
        metric, scorer = metric or self.objective.metric, self.custom.scorer
        if metric == "accuracy" and self.task.domain == "terminal":
            return "mean reward"
        if metric == "accuracy" and self.task.domain == "custom":
            if scorer == "json_fields":
                return "share of fields right"
            if scorer == "judge" or self.custom.own_scorer:
                return "mean grade"
        return metric

    def all_datasets(self) -> dict[str, DatasetConfig]:
        tables = {MAIN_DATASET: self.task, **self.datasets}
        if not self.app:
            return tables
        return {name: table.for_app(is_prompt=bool(self.app.prompt)) for name, table in tables.items()}


def load_config(root: Path) -> Config:
    """Reads a workspace's settings. Raises InputError naming each wrong one, but never its value."""
    path = root / CONFIG_NAME
    try:
        config = Config.model_validate(use_copies(root, tomllib.loads(path.read_text(encoding="utf-8-sig"))))
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{root} is not a workspace: it has no {CONFIG_NAME}. "
            "Name one with `-C DIR`, or make one with `meta-harness init`."
        ) from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}") from None
    except ValidationError as error:
        lines = (f"  {each}" for each in problems(error, "no such setting"))
        raise InputError("\n".join([f"Mend these settings in {path}:", *lines])) from None
    if MAIN_DATASET in config.datasets:
        raise InputError(f"{path}: `{MAIN_DATASET}` names the dataset of [task]; rename [datasets.main].")
    aliases = [alias for model in config.all_models().values() for alias in set(model.aliases)]
    if twice := [alias for alias in aliases if aliases.count(alias) > 1]:
        raise InputError(f"{path}: two models have {twice[0]!r} among their `aliases`. Remove it from one.")
    if config.task.domain in ("math", "terminal") or (config.app and not config.app.prompt):
        tables = {
            table: {name: model.for_long_work() for name, model in getattr(config, table).items()}
            for table in ("models", "transfer")
        }
        return config.model_copy(update={"model": config.model.for_long_work(), **tables})
    return config
