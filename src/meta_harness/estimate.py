"""What a search is likely to cost, found without calling a model."""

from dataclasses import dataclass, replace
from itertools import pairwise
from os.path import commonprefix
from typing import Any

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
# Assumed, not measured: the replies and final tokens of an agent that only glances and writes.
_SHORT_CONVERSATION = 8, 20_000
_SHORT_REPLY_TOKENS, _LONG_REPLY_TOKENS = 400, 4000
_RECENT_ITERATIONS, _SPREAD = 5, 2


@dataclass(frozen=True)
class Item:
    """One line of the estimate. Only low has short replies, cached prefixes and early eliminations."""

    what: str
    low_usd: float
    high_usd: float
    basis: str


class Meter(ModelClient):
    """Sizes requests instead of sending them. Each reply is a placeholder, and counted at its longest."""

    def __init__(self, config: ModelConfig, ledger: Ledger, budget: Budget) -> None:
        super().__init__(config, ledger, budget)
        self._prompts: list[bytes] = []
        self._asked: set[tuple[int, int]] = set()
        self._most_usd = 0.0

    def take(self) -> tuple[float, float]:
        """The least and the most that the calls since the last time would cost."""
        prompts, most_usd = sorted(self._prompts), self._most_usd
        self._prompts, self._most_usd = [], 0.0
        # In sorted order, a prompt shares the most with one beside it.
        shared = [0, *(len(commonprefix(pair)) for pair in pairwise(prompts)), 0]  # noqa: RUF071
        least_usd = sum(map(self._least_usd, prompts, map(max, pairwise(shared))))
        return least_usd, most_usd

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
    whole = [
        (min(row["cost_usd"] * trials, row["paid_usd"]), (row["cost_usd"] + judge_usd) * trials)
        for row in board
    ]
    items = []
    for name in search.pending():
        if results.task.domain.open_ended:
            whole.append((0, results.task.config.budget.usd))
            basis = "the budget: an agent's cost is unknown until it has run"
        else:
            low, high = search.loop.wait(_probe(runner, results.candidate(name), trials))
            # A deadline may make any call an ordinary one, so batches lower only the low end.
            whole.append((low * (_BATCH_SHARE if search.evaluator.uses_batches else 1), high))
            basis = "the size of its requests"
        items.append(Item(f"evaluate {name}", *whole[-1], basis))
    if board and (labels := len(waiting_labels(search.project, results.analysis))):
        scored = len(results.analysis.named("rescored"))
        what = f"score {counted(scored, 'candidate')} again, with {counted(labels, 'new label')}"
        items.append(Item(what, 0, scored * max(costs[1] for costs in whole), "the dearest so far"))
    if plan.remaining and whole:
        config = results.task.config
        count = plan.remaining * config.search.candidates * config.proposer.parallel
        raced = 1 / 3 if config.search.racing else 1
        low = count * raced * min(costs[0] for costs in whole)
        high = count * max(costs[1] for costs in whole)
        items.append(Item(f"evaluate up to {count} proposals", low, high, "the cheapest and dearest so far"))
        if config.search.merge and config.proposer.history:
            high = plan.remaining * max(costs[1] for costs in whole)
            items.append(Item(f"evaluate up to {plan.remaining} merges", 0, high, "the dearest so far"))
        if config.proposer.kind != "rules" and (call_usd := max(costs[1] for costs in whole) / trials):
            high = plan.remaining * min(config.limits.lab_calls * call_usd, config.budget.usd)
            items.append(Item("the proposer's experiments", 0, high, "`lab_calls`, at the dearest so far"))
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


async def _probe(runner: Runner, candidate: Candidate, trials: int) -> tuple[float, float]:
    """Learning is paid once, and the probed samples stand for the split."""
    samples = runner.task.samples("search")
    meters = {model for model in runner.models.values() if isinstance(model, Meter)}

    def take() -> tuple[float, float]:
        least, most = zip(*(meter.take() for meter in meters), strict=True)
        return sum(least), sum(most)

    probed = samples[:: max(1, len(samples) // _PROBED_SAMPLES)]
    async with TrialScheduler(runner, candidate, lambda _: None) as scheduler:
        await scheduler.learn(samples)
        learning = take()
        await scheduler.run([(sample, 0) for sample in probed])
    solving, scale = take(), trials / len(probed)
    return learning[0] + solving[0] * scale, learning[1] + solving[1] * scale


def _proposer(results: Results, iterations: int) -> Item:
    config, max_usd = results.task.config.proposer, configured(results.task).max_usd()
    what = f"{iterations} iterations of `{config.kind}`"
    if not max_usd:
        return Item(what, 0, 0, "free" if max_usd == 0 else "its own spend is not metered")
    query = "select iteration, fsum(cost_usd) as usd from spend where role = 'proposer' group by 1 order by 1"
    if paid := [row["usd"] for row in results.analysis.rows(query)[-_RECENT_ITERATIONS:]]:
        low, high, basis = min(paid) / _SPREAD, max(paid) * _SPREAD, "its recent iterations"
    elif config.kind in AGENT_KINDS:
        pricing, longest = pricing_of(config.agent_model()), (config.max_turns, config.context_tokens)
        low = _conversation_usd(pricing, *_SHORT_CONVERSATION, _SHORT_REPLY_TOKENS)
        high = config.parallel * _conversation_usd(pricing, *longest, _LONG_REPLY_TOKENS)
        basis = "a short conversation, and " + ("its cap" if high >= max_usd else "the longest")
    else:
        low, high, basis = 0, max_usd, "its cap"
    return Item(what, iterations * min(low, max_usd), iterations * min(high, max_usd), basis)


def _conversation_usd(pricing: Pricing, replies: int, tokens: int, reply_tokens: int) -> float:
    """For a conversation that grows evenly to `tokens`, and is cached from each turn to the next."""
    step = tokens // replies
    return sum(
        pricing.cost_usd((turn + 1) * step, reply_tokens, turn * step, step) for turn in range(replies)
    )
