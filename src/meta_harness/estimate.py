"""What a search is likely to cost, found without calling a model."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

from meta_harness.core.config import Config
from meta_harness.core.config.model import AGENT_KINDS, ModelConfig
from meta_harness.core.media import names_in
from meta_harness.core.text import counted
from meta_harness.evaluation.labels import waiting_labels
from meta_harness.evaluation.results import Results
from meta_harness.evaluation.scheduler import TrialScheduler
from meta_harness.evaluation.trial import Runner
from meta_harness.models.attachments import PAGE_TOKENS, attachment_tokens
from meta_harness.models.base import ForwardedRequest, ModelReply, ModelRequest
from meta_harness.models.budget import Budget
from meta_harness.models.client import ModelClient
from meta_harness.models.dispatch import Completion, cost_of
from meta_harness.models.gateway import Gateway
from meta_harness.models.prefixes import least_cached_tokens
from meta_harness.models.prices import Pricing, pricing_of
from meta_harness.models.request import request_bytes
from meta_harness.models.thinking import prompt_of
from meta_harness.proposer.iteration import configured
from meta_harness.records import Candidate
from meta_harness.search import Plan, Search
from meta_harness.store.ledger import Ledger

_PROBED_SAMPLES = 8
# Plain English is near the first; code, numbers and other scripts are nearer the second.
_MOST_BYTES_A_TOKEN = 5
_FEWEST_BYTES_A_TOKEN = 2.5
_BATCH_SHARE = 0.5
_USUAL_BYTES_A_TOKEN = 4
# These are assumed, not measured. An agent that only glances and writes has these replies and final tokens.
_SHORT_CONVERSATION = 8, 20_000
_SHORT_REPLY_TOKENS, _LONG_REPLY_TOKENS = 400, 4000
# A thorough one uses this share of its turns and its context, and writes this share of what is in that.
_THOROUGH_SHARE = 0.5
_LIKELY_ANSWER_TOKENS, _LIKELY_THINKING_TOKENS = 500, 1500
_RECENT_ITERATIONS, _SPREAD = 5, 2


@dataclass(frozen=True)
class Item:
    """One line of the estimate. It is likely to cost from `low_usd` to `likely_usd`.

    Only low has cached prefixes, batches and early eliminations. High has each reply and turn at its limit.
    """

    what: str
    low_usd: float
    likely_usd: float
    high_usd: float
    basis: str


class Costs(NamedTuple):
    """In dollars, as in `Item`."""

    low: float
    likely: float
    high: float


class Meter(ModelClient):
    """Sizes requests instead of sending them. Each reply is a placeholder, and counted at its longest."""

    def __init__(self, config: ModelConfig, ledger: Ledger, budget: Budget) -> None:
        super().__init__(config, ledger, budget)
        self._prompts: list[bytes] = []
        self._asked: set[tuple[int, int]] = set()
        self._likely_usd = self._most_usd = 0.0

    def take(self) -> Costs:
        """What the calls since the last time would cost."""
        prompts, likely_usd, most_usd = sorted(self._prompts), self._likely_usd, self._most_usd
        self._prompts, self._likely_usd, self._most_usd = [], 0.0, 0.0
        # In sorted order, a prompt shares the most with one beside it.
        shared = [0, *(len(commonprefix(pair)) for pair in pairwise(prompts)), 0]  # noqa: RUF071
        least_usd = sum(map(self._least_usd, prompts, map(max, pairwise(shared))))
        return Costs(least_usd, likely_usd, most_usd)

    def _least_usd(self, prompt: bytes, shared: int) -> float:
        is_cached = shared / _FEWEST_BYTES_A_TOKEN >= least_cached_tokens(self.config.name)
        read = shared * (is_cached and self.config.prompt_cache) // _MOST_BYTES_A_TOKEN
        return self.pricing.cost_usd(len(prompt) // _MOST_BYTES_A_TOKEN, 1, read)

    async def prepare(self) -> None:
        pass

    async def complete(self, request: ModelRequest, *, draw: int = 0, **_: Any) -> Completion:
        tokens = round(request_bytes(request) / _FEWEST_BYTES_A_TOKEN)
        tokens += attachment_tokens(request, self.config.name)
        answer, stop_reason = (request.choices[0], "end") if request.choices else ("?", "length")
        if isinstance(request, ForwardedRequest):
            tokens += PAGE_TOKENS * len(names_in(prompt_of(request)))
            reply = ModelReply(answer, tokens, request.max_tokens * request.replies)
        else:
            reply = ModelReply(answer, tokens, self.thinking.most_output_tokens(request), stop_reason)
        if request.tools:
            # Keeps a tool loop going to its last turn, and runs no tool.
            call = {"id": f"call_{len(request.messages)}", "name": "no such tool", "arguments": {}}
            reply = replace(reply, stop_reason="tool_use", tool_calls=(call,))
        # The call cache answers what another seed has asked.
        prompt = prompt_of(request).encode()
        if request.messages[-1]["role"] != "tool" and (hash(prompt), draw) not in self._asked:
            self._asked.add((hash(prompt), draw))
            self._prompts.append(prompt)
        self._most_usd += cost_of(reply, self.pricing)
        thinks = reply.output_tokens > request.max_tokens
        written = min(request.max_tokens, _LIKELY_ANSWER_TOKENS) + _LIKELY_THINKING_TOKENS * thinks
        read = round(reply.input_tokens * _FEWEST_BYTES_A_TOKEN / _USUAL_BYTES_A_TOKEN)
        self._likely_usd += self.pricing.cost_usd(read, min(written, reply.output_tokens))
        return Completion(reply, 0.0, False)


class _MeteredGateway(Gateway):
    def _open(self, model: ModelConfig) -> ModelClient:
        return Meter(model, self.ledger, self.budget)


def estimate(search: Search, plan: Plan) -> list[Item]:
    results, real = search.results, search.evaluator.runner
    runner = real.variant(gateway=_MeteredGateway(real.gateway.ledger, search.budget))
    samples = results.task.samples("search")
    trials = len(samples) * results.task.config.search.repeats
    board = results.analysis.named("listed_and_paid")
    # A trial's cost leaves out its judge's, which is nothing for an answer that was judged before.
    judge_usd = _judge_usd(results)
    whole = []
    for row in board:
        listed_usd = (row["cost_usd"] + judge_usd) * trials
        whole.append(Costs(min(row["cost_usd"] * trials, row["paid_usd"]), listed_usd, listed_usd))
    items = []
    for name in search.pending():
        if results.task.domain.open_ended:
            whole.append(Costs(0, results.task.config.budget.usd, results.task.config.budget.usd))
            basis = "the budget: an agent's cost is unknown until it has run"
        else:
            low, likely, high = search.loop.wait(_probe(runner, results.candidate(name), trials))
            # A deadline may make any call an ordinary one, so batches lower only the low end.
            whole.append(Costs(low * (_BATCH_SHARE if search.evaluator.uses_batches else 1), likely, high))
            basis = "the size of its requests"
        items.append(Item(f"evaluate {name}", *whole[-1], basis))
    if not whole:
        return items
    cheapest = min(each.low for each in whole)
    likely, dearest = max(each.likely for each in whole), max(each.high for each in whole)

    def add(what: str, evaluations: float, basis: str, low_usd: float = 0) -> None:
        items.append(Item(what, low_usd, evaluations * likely, evaluations * dearest, basis))

    if board and (labels := len(waiting_labels(search.project, results.analysis))):
        scored = len(results.analysis.named("rescored"))
        what = f"score {counted(scored, 'candidate')} again, with {counted(labels, 'new label')}"
        add(what, scored, "the dearest so far")
    if plan.remaining:
        config = results.task.config
        count = plan.remaining * config.search.candidates * config.proposer.parallel
        raced = 1 / 3 if config.search.racing else 1
        add(
            f"evaluate up to {count} proposals",
            count,
            "the cheapest and dearest so far",
            count * raced * cheapest,
        )
        if config.search.merge and config.proposer.history:
            add(f"evaluate up to {plan.remaining} merges", plan.remaining, "the dearest so far")
        if config.proposer.kind != "rules" and dearest:
            each = min(config.limits.lab_calls / trials, config.budget.usd / dearest)
            add("the proposer's experiments", plan.remaining * each, "`lab_calls`, at the dearest so far")
        items.append(_proposer(results, plan.remaining))
    return items


def _judge_usd(results: Results) -> float:
    """What judging one trial, and playing its user, has cost on average."""
    if not results.task.domain.judges:
        return 0.0
    query = (
        "select fsum(cost_usd) / count(distinct trial_id) as usd from steps where kind in ('judge', 'user')"
    )
    return float(results.analysis.rows(query)[0]["usd"] or 0)


async def _probe(runner: Runner, candidate: Candidate, trials: int) -> Costs:
    """Learning is paid once, and the probed samples stand for the split."""
    samples = runner.task.samples("search")
    meters = {model for model in runner.models.values() if isinstance(model, Meter)}

    def take() -> list[float]:
        return [sum(each) for each in zip(*(meter.take() for meter in meters), strict=True)]

    probed = samples[:: max(1, len(samples) // _PROBED_SAMPLES)]
    async with TrialScheduler(runner, candidate, lambda _: None) as scheduler:
        await scheduler.learn(samples)
        learning = take()
        await scheduler.run([(sample, 0) for sample in probed])
    solving, scale = take(), trials / len(probed)
    return Costs(*(once + each * scale for once, each in zip(learning, solving, strict=True)))


def _proposer(results: Results, iterations: int) -> Item:
    config, max_usd = results.task.config.proposer, configured(results.task).max_usd()
    what = f"{iterations} iterations of `{config.kind}`"
    if not max_usd:
        return Item(what, 0, 0, 0, "free" if max_usd == 0 else "its own spend is not metered")
    costs, basis = Costs(0, max_usd, max_usd), "its cap"
    if config.kind in AGENT_KINDS:
        costs, basis = _assumed(results.task.config), "a short conversation, half of its limits, and all"
    query = (
        "select iteration, fsum(cost_usd) as usd from spend where role = 'proposer' and iteration > 0 "
        "group by 1 order by 1"
    )
    if paid := [row["usd"] for row in results.analysis.rows(query)[-_RECENT_ITERATIONS:]]:
        low, likely, basis = min(paid) / _SPREAD, max(paid) * _SPREAD, "its recent iterations"
        costs = Costs(low, likely, max(likely, costs.high))
    low, likely, high = (iterations * min(usd, max_usd) for usd in costs)
    return Item(what, low, likely, high, basis)


def _assumed(config: Config) -> Costs:
    """An iteration of the agent, from its prices and limits alone."""
    proposer = config.proposer
    pricing, turns, tokens = pricing_of(proposer.agent_model()), proposer.max_turns, proposer.context_tokens
    short = _conversation_usd(pricing, *_SHORT_CONVERSATION, _SHORT_REPLY_TOKENS)
    replies, length = math.ceil(_THOROUGH_SHARE * turns), round(_THOROUGH_SHARE * tokens)
    thorough = _conversation_usd(pricing, replies, length, round(_THOROUGH_SHARE * length / replies))
    longest = _conversation_usd(pricing, turns, tokens, _LONG_REPLY_TOKENS)
    low, likely, high = sorted((short, thorough, longest))
    return Costs(
        low * (_BATCH_SHARE if config.batches_proposer else 1),
        proposer.parallel * likely,
        proposer.parallel * high,
    )


def _conversation_usd(pricing: Pricing, replies: int, tokens: int, reply_tokens: int) -> float:
    """For a conversation that grows evenly to `tokens`, and is cached from each turn to the next."""
    step = tokens // replies
    return sum(
        pricing.cost_usd((turn + 1) * step, reply_tokens, turn * step, step) for turn in range(replies)
    )
