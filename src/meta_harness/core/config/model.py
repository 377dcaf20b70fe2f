"""The `[model]`, `[budget]` and `[proposer]` tables, and the base class of every table."""

import re
from string import Template
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from meta_harness.core.validation import problems

# These shape the request or multiply its cost, which the budget's bound would not see.
_RESERVED_FIELDS = frozenset(
    {"model", "messages", "system", "tools", "stop", "stop_sequences", "stream", "n", "best_of"}
    | {"max_tokens", "max_completion_tokens", "n_predict", "response_format", "models"}
    | {"input", "instructions", "max_output_tokens", "previous_response_id", "conversation", "background"}
)
_LONG_WORK_TOKENS = 8192
AGENT_KINDS = ("agent", "claude")
"""Two names of the built-in agent."""

VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Section(BaseModel):
    """Frozen, and strict about keys: a misspelt setting is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("give a URL such as http://127.0.0.1:8000/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("the URL is stored, so it may hold no password or query; use api_key_env or query")
    return url.rstrip("/")


BaseUrl = Annotated[str, AfterValidator(_check_url)]
_SECRET_FIELD = re.compile(r"key|token$|secret|passw|authorization|cookie|^(code|sig)$", re.IGNORECASE)
_PROVIDER_KEYS = {
    "api": ("openai", "azure", "bedrock", "vertex"),
    "workspace_id": ("anthropic",),
    "deployment": ("azure",),
    "api_version": ("azure",),
    "region": ("bedrock", "vertex"),
    "project": ("vertex",),
}
_NEEDED_KEYS = {"azure": ("base_url",), "bedrock": ("region",), "vertex": ("region", "project")}


def _check_templates(table: dict[str, str]) -> dict[str, str]:
    for name, text in table.items():
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII) or name.lower() in (
            "host",
            "content-length",
            "content-type",
        ):
            raise ValueError(f"{name!r} cannot be set")
        if not (Template(text).is_valid() and text.isascii() and text.isprintable()):
            raise ValueError(
                f"`{name}` must be one line of ASCII, with `$NAME` for a variable and `$$` for `$`"
            )
        if _SECRET_FIELD.search(name) and not Template(text).get_identifiers():
            raise ValueError(f'settings are stored, so take `{name}` from a variable, as in "$GATEWAY_KEY"')
    return table


Templates = Annotated[dict[str, str], AfterValidator(_check_templates)]
UrlPart = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:-]*$")]
WorkspaceId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]


class Price(Section):
    """Dollars for a million tokens."""

    input: float = Field(ge=0)
    """Prompt tokens."""
    output: float = Field(ge=0)
    """Reply tokens, reasoning included."""
    cache_read: float | None = Field(default=None, ge=0)
    """Prompt tokens read from the provider's cache. By default, as `input`."""
    cache_write: float | None = Field(default=None, ge=0)
    """Prompt tokens written to the provider's cache. By default, as `input`; a quarter more at Anthropic."""


class ModelConfig(Section):
    """The frozen model."""

    # Each but `local` is a module in `models/providers/`.
    provider: Literal["anthropic", "openai", "azure", "bedrock", "vertex", "local"] = "local"
    """`openai` is any compatible endpoint."""
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The model's name at the provider."""
    aliases: tuple[str, ...] = ()
    """Other names that it answers to, such as the one in an app's code."""
    base_url: BaseUrl | None = None
    """The endpoint, if not the provider's own."""
    api_key_env: str | None = Field(default=None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """The name of the variable that holds the key. A key is never stored."""
    api: Literal["chat", "responses"] | None = None
    """Chat Completions or Responses. Default: Responses only where needed; Messages at Bedrock and Vertex."""
    workspace_id: WorkspaceId | None = None
    """For `anthropic`: the workspace to bill, for a key that can act on several."""
    deployment: UrlPart | None = None
    """For `azure`: the deployment, if it is not called as the model is."""
    api_version: UrlPart | None = None
    """For `azure`: a dated version of the API, such as `2024-10-21`. Default: the v1 API."""
    region: Annotated[str, Field(pattern=r"^[a-z0-9-]+$")] | None = None
    """For `bedrock` and `vertex`: where the calls go."""
    project: UrlPart | None = None
    """For `vertex`: the Google Cloud project."""
    headers: Templates = Field(default_factory=dict)
    """Further headers of every request. `$NAME` is a variable's value, which is never stored."""
    query: Templates = Field(default_factory=dict)
    """Further query parameters of every request, written as `headers` are."""
    concurrency: int = Field(default=16, ge=1, le=1024)
    """The most calls in flight at once. Fewer trials run if [inputs are very long](data.md#limits)."""
    max_tokens: int = Field(default=1024, ge=1)
    """The longest answer; 8,192 by default in `math`, `terminal` and apps. A harness may ask for less."""
    thinking_tokens: int | None = Field(default=None, ge=1)
    """Further room for a model that thinks. Default: three times `max_tokens`, and at least 8,192."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """Further fields of every request, such as `temperature`."""
    price: Price | None = None
    """Overrides the price list."""
    prompt_cache: bool = True
    """Has the provider [cache](costs.md#the-prompt-cache) the starts that prompts share."""
    batches: bool = False
    """For `anthropic` and `openai`: evaluate through [batches](costs.md#batches), at half the price and in
    hours. They are not eligible for zero data retention."""
    timeout_s: float = Field(default=600, gt=0)
    """Seconds to wait for one reply before trying again."""
    outage_s: float = Field(default=60, gt=0)
    """Seconds of nothing but failures after which the endpoint counts as down and the run stops."""

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        if reserved := sorted(_RESERVED_FIELDS & self.settings.keys()):
            raise ValueError(f"`settings` may not hold {', '.join(reserved)}, which each call sets itself")
        if self.provider != "local" and "name" not in self.model_fields_set:
            raise ValueError("set `name` to the model's name at the provider")
        for table in ("output_config", "text"):
            if not isinstance(self.settings.get(table, {}), dict):
                raise ValueError(f"`settings.{table}` must be a table")
        for key, providers in _PROVIDER_KEYS.items():
            if getattr(self, key) and self.provider not in providers:
                listed = " or ".join(f'"{provider}"' for provider in providers)
                raise ValueError(f"`{key}` has no effect unless `provider` is {listed}")
        if self.batches and self.provider not in ("anthropic", "openai"):
            raise ValueError('`batches` works only where `provider` is "anthropic" or "openai"')
        if absent := [f"`{key}`" for key in _NEEDED_KEYS.get(self.provider, ()) if not getattr(self, key)]:
            raise ValueError(f'provider "{self.provider}" needs {" and ".join(absent)}')
        if self.api == "responses" and self.region:
            raise ValueError(f'at "{self.provider}", `api` can only be "chat"')
        sampling = sorted({"temperature", "top_p", "top_k"} & self.settings.keys())
        is_claude = (self.provider == "anthropic" and not self.base_url) or (self.region and not self.api)
        if sampling and is_claude:
            raise ValueError(f"Anthropic's models take no {', '.join(sampling)}; remove it from `settings`")
        return self

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases

    def identity(self) -> dict[str, Any]:
        """Everything that can change a reply. Results and cached calls belong to it."""
        identity = self.model_dump(include={"provider", "name", "base_url", "max_tokens", "settings"})
        # Only where they are set, so that the calls cached before these existed keep their keys.
        return identity | self.model_dump(include={"api", "thinking_tokens", "deployment"}, exclude_none=True)

    def for_long_work(self) -> Self:
        """With room for a worked solution or a whole file, unless the user has set a limit."""
        if self.provider == "local" or "max_tokens" in self.model_fields_set:
            return self
        return self.model_copy(update={"max_tokens": _LONG_WORK_TOKENS})


class BudgetConfig(Section):
    """Caps on one run of a command, over the model and the proposer together."""

    usd: float = Field(default=10, ge=0)
    """Dollars a run."""
    tokens: int | None = Field(default=None, ge=0)
    """Tokens a run. Cached calls are not counted."""
    time_s: float | None = Field(default=None, gt=0)
    """Seconds a run."""
    iteration_usd: float | None = Field(default=None, ge=0)
    """Dollars an iteration."""
    iteration_tokens: int | None = Field(default=None, ge=0)
    """Tokens an iteration."""
    iteration_time_s: float | None = Field(default=None, gt=0)
    """Seconds an iteration."""
    batches_s: float = Field(default=8 * 3600, gt=0)
    """With `batches`: seconds into a run, and at most three quarters of a cap on time, after which
    batches are cancelled and ordinary calls are made."""


class ProposerConfig(Section):
    """What writes new candidates."""

    kind: str = "rules"
    """`rules` (free), `agent` (or `claude`), `command`, or one that an installed package adds."""
    sees: Literal["scores", "summaries", "traces", "both"] = "both"
    """What the proposer's folder and the tools show. `both` is summaries and traces."""
    history: bool = True
    """False shows only the seeds and keeps no notes, which makes the search best-of-N."""
    parallel: int = Field(default=1, ge=1, le=16)
    """Proposers that work at once, on different failure groups. They share `max_usd`. Not for `rules`."""
    timeout_s: float = Field(default=1800, gt=0)
    """For `agent` and `command`: seconds an iteration, repairs included."""
    repairs: int = Field(default=1, ge=0, le=20)
    """For `agent` and `command`: how often proposals that fail their checks are handed back."""

    provider: Literal["anthropic", "openai", "azure", "bedrock", "vertex"] | None = None
    """For `agent`: as in `[model]`; by default `anthropic`. For `command`: whose models it calls, metered."""
    model: str = "claude-opus-5-6"
    """For `agent`: a model that calls tools. The default is only for `anthropic`."""
    api: Literal["chat", "responses"] | None = None
    """For `agent`: as in `[model]`."""
    deployment: UrlPart | None = None
    """For `agent`: as in `[model]`."""
    api_version: UrlPart | None = None
    """For `agent`: as in `[model]`."""
    region: str | None = None
    """For `agent`: as in `[model]`."""
    project: UrlPart | None = None
    """For `agent`: as in `[model]`."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """For `agent`: further fields of every request. Claude gets adaptive `thinking` unless this sets it."""
    base_url: BaseUrl | None = None
    """For `agent` or with `provider`: the endpoint, if not the provider's own."""
    api_key_env: VariableName | None = None
    """For `agent` or with `provider`: the key's variable. Default: the usual one, except with `base_url`."""
    workspace_id: WorkspaceId | None = None
    """For `agent` or with `provider`: the workspace to bill, for a key that can act on several."""
    headers: Templates = Field(default_factory=dict)
    """For `agent` or with `provider`: further headers, as in `[model]`."""
    query: Templates = Field(default_factory=dict)
    """For `agent` or with `provider`: further query parameters, as in `[model]`."""
    price: Price | None = None
    """For `agent` or with `provider`: overrides the price list."""
    effort: Literal["low", "medium", "high", "xhigh", "max"] = "high"
    """For `agent`: how hard the model thinks. It is left out for a model that refuses it."""
    max_turns: int = Field(default=60, ge=1)
    """For `agent`: replies an iteration."""
    max_usd: float = Field(default=4, gt=0)
    """For `agent` or with `provider`: dollars an iteration. They also count against `[budget]`."""
    max_tokens: int = Field(default=32_000, ge=1024)
    """For `agent`: the longest reply, thinking included."""
    context_tokens: int = Field(default=150_000, ge=1024)
    """For `agent`: past this length the agent writes a handover and goes on in a new conversation."""
    batches: bool | None = None
    """For `agent`: sends each turn as a batch, while that is cheaper. By default as `[model] batches`, if
    both have the same endpoint and account."""

    command: tuple[str, ...] = ()
    """For `command`: the program and its arguments."""
    env: tuple[VariableName, ...] = ()
    """For `command`: names of the variables that it gets from your environment."""
    read: tuple[str, ...] = ()
    """For `command`: paths that it may read, besides its folder and the system's programs."""
    write: tuple[str, ...] = ()
    """For `command`: paths that it may read and write, besides its folder."""

    @model_validator(mode="after")
    def _runnable(self) -> Self:
        # A candidate's origin is its proposer's kind, and these origins have meanings of their own.
        if self.kind in ("seed", "control", "user", "hand", "merge"):
            raise ValueError(f'kind "{self.kind}" is reserved, and cannot name a proposer')
        if self.kind == "rules" and self.parallel > 1:
            raise ValueError('"rules" would make the same proposals each time, so remove `parallel`')
        if self.kind == "command" and not self.command:
            raise ValueError('kind "command" needs `command`, the program and its arguments')
        if self.provider == "openai" and self.workspace_id:
            raise ValueError('`workspace_id` has no effect with `provider = "openai"`')
        if self.kind == "command" and self.provider not in (None, "anthropic", "openai"):
            raise ValueError('for kind "command", `provider` is "anthropic" or "openai"')
        if self.kind in AGENT_KINDS:
            if self.provider not in (None, "anthropic") and "model" not in self.model_fields_set:
                raise ValueError("set `model` to the name of the agent's model at the provider")
            try:
                self.agent_model()
            except ValidationError as error:
                raise ValueError(problems(error)[0]) from None
        return self

    def agent_model(self) -> ModelConfig:
        shared = {*_PROVIDER_KEYS, "base_url", "api_key_env", "headers", "query", "price"}
        provider = self.provider or "anthropic"
        is_claude = "claude-" in self.model and provider not in ("openai", "azure") and not self.api
        return ModelConfig(
            provider=provider,
            name=self.model,
            # Only the test call before a search is given room to think, and it needs no answer.
            thinking_tokens=1,
            batches=bool(self.batches),
            settings=({"thinking": {"type": "adaptive"}} if is_claude else {}) | self.settings,
            **self.model_dump(include=shared),
        )

    @property
    def sees_traces(self) -> bool:
        return self.sees in ("traces", "both")

    @property
    def sees_summaries(self) -> bool:
        return self.sees in ("summaries", "both")

    def allowed_s(self, budget_s: float | None) -> float:
        """The proposer's time in this iteration, given what the budget has left."""
        return self.timeout_s if budget_s is None else min(self.timeout_s, budget_s)
