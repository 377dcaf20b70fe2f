"""What the agent's turns cost, with the prompt cache and in batches, against the server that bills."""

import asyncio
import json

import pytest

from meta_harness.core.config import Config
from meta_harness.erasure.mentions import Mentions
from meta_harness.models.batches import apis, queue, turns
from meta_harness.proposer import iteration
from meta_harness.proposer.tools.toolbox import EDITOR
from meta_harness.records import Grade, Trial
from meta_harness.store.batches import open_batches
from meta_harness.store.replies import Replies
from meta_harness.store.trials import TrialWriter
from meta_harness.workspace import Workspace
from tests.support.batch_server import BatchServer
from tests.support.proposals import run_proposer, store_history
from tests.support.small_context import HARNESS

CLAUDE, GPT, TURNS = "claude-opus-5-6", "gpt-6-luna", 5


def create(path, text):
    return {"name": EDITOR, "arguments": {"command": "create", "path": path, "file_text": text}}


def reply(prompt):
    """Each turn but the last writes files, and with so many that no automatic mark looks back past them."""
    if (turn := prompt.count("step-done")) == TURNS - 1:
        return "Done."
    files = {"proposals/new/harness.py": HARNESS, "proposals/new/proposal.json": "{}"}
    files |= {f"scratch{number}": "A line.\n" * 20 for number in range(10)}
    view = {"name": EDITOR, "arguments": {"command": "view", "path": f"{turn}-step-done"}}
    return [*map(create, files, files.values()), view]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(queue, "_POLL_S", (0.01, 0.01))
    with BatchServer(reply) as server:
        yield server


def settings(server, model=CLAUDE, **more):
    where = (
        {"base_url": server.anthropic_url}
        if model == CLAUDE
        else {"provider": "openai", "base_url": server.url}
    )
    return {"kind": "agent", "model": model, **where, **more}


def read_their_last_turns(charges):
    return [each.read for each in charges[1:]] == [each.input_tokens for each in charges[:-1]]


@pytest.mark.parametrize("idle_s", [600, 7200])
async def test_instructions_are_kept_for_the_next_iteration_if_it_comes_soon(small_context, server, idle_s):
    for _ in range(2):
        context = small_context(**settings(server))
        context.idle_s = idle_s
        context.checkpoint.unlink(missing_ok=True)
        server.advance(idle_s)
        await run_proposer(context)
    first, second = server.charges[0], server.charges[TURNS]
    assert read_their_last_turns(server.charges[TURNS:])
    assert second.read == first.written.get("1h", 0) and bool(second.read) == (idle_s < 3600)
    assert context.budget.spent_usd == pytest.approx(server.usd)


async def test_proposers_side_by_side_write_the_instructions_once(small_context, server):
    first, second = (small_context(**settings(server)) for _ in range(2))
    second.member, second.has_begun, second.checkpoint = 2, first.has_begun, first.root / "second"
    server.latency_s = 0.05
    await asyncio.gather(run_proposer(second), run_proposer(first))
    assert sum("1h" in each.written for each in server.charges) == 1


@pytest.mark.parametrize("model", [CLAUDE, GPT])
async def test_turns_in_batches_keep_their_cache_and_use_none_of_the_time(
    small_context, server, monkeypatch, model
):
    send = queue.BatchQueue.send_alone

    async def slowly(*arguments):
        loop, now = asyncio.get_running_loop(), asyncio.get_running_loop().time
        monkeypatch.setattr(loop, "time", lambda: now() + 1000)
        server.advance(1000)
        await send(*arguments)

    monkeypatch.setattr(queue.BatchQueue, "send_alone", slowly)
    context = small_context(**settings(server, model, batches=True))
    await run_proposer(context)
    assert (server.sizes, server.requests) == ([1] * TURNS, []) and read_their_last_turns(server.charges)
    assert context.budget.spent_usd == pytest.approx(server.usd)
    assert sum(step.cost_usd for step in context.steps) == pytest.approx(server.usd)
    assert not server.files and not open_batches(context.layout.batches)


@pytest.mark.parametrize(("fault", "batched"), [("miss", 2), ("error", 0), ("late", 0), ("no room", 0)])
async def test_ordinary_calls_take_over(small_context, server, monkeypatch, fault, batched):
    more = {"parallel": 2, "max_usd": 1} if fault == "no room" else {}
    if fault == "miss":
        server.cache.store = lambda charge: None
        monkeypatch.setattr(turns, "_LIKELY_REPLY_TOKENS", 10)
    server.item_script += [500] * (fault == "error")
    if fault == "late":
        server.is_paused = True
        monkeypatch.setattr(turns, "_WAIT_SHARE", 1e-5)
    context = small_context(**settings(server, batches=True, **more))
    await run_proposer(context)
    assert [each.share for each in server.charges] == [0.5] * batched + [1] * (TURNS - batched)
    assert context.budget.spent_usd == pytest.approx(server.usd) and not server.batches


async def stop(work, when):
    """As Ctrl-C does. Returns whether the work had ended a few seconds later."""
    task = asyncio.create_task(work)
    while not (task.done() or when()):
        await asyncio.sleep(0.005)
    task.cancel()
    return bool((await asyncio.wait([task], timeout=5))[0])


def leave_turn_open(folder, server):
    def is_sent():
        return any(each.id for each in open_batches(folder.root / "store" / "batches"))

    folder.configure(proposer=settings(server, batches=True, repairs=0))
    server.is_paused = True
    with folder.open() as run:
        store_history(run, "ask", lambda n: n > 5, origin="seed")
        run.budget.begin_iteration(1)
        run.loop.wait(stop(iteration.propose(run.evaluator, run.analyze(), 1, 1), is_sent))


async def test_a_stop_does_not_wait_for_a_provider_that_hangs(small_context, server, monkeypatch):
    monkeypatch.setattr(turns, "_DELETE_S", 0.01)
    monkeypatch.setattr(apis.BatchApi, "delete", lambda *_: asyncio.sleep(60))
    context = small_context(**settings(server, batches=True))
    assert await stop(run_proposer(context), lambda: context.recorded("model"))
    assert [each.is_collected for each in open_batches(context.layout.batches)] == [True]


def test_a_turn_that_is_collected_later_counts_for_its_iteration(folder, server):
    leave_turn_open(folder, server)
    server.is_paused = False
    with folder.open() as run:
        run.evaluate()
        run.evaluator.store_charges()
    assert folder.sql("select iteration from charges where role = 'proposer'") == [(1,)]


def test_turning_the_proposers_setting_off_cancels_its_turn(folder, server):
    leave_turn_open(folder, server)
    model = {"provider": "anthropic", "name": CLAUDE, "base_url": server.anthropic_url, "batches": True}
    folder.configure(model=model, proposer={"batches": False}, budget={"batches_s": 60})
    with folder.open() as run:
        run.evaluate()
        assert run.budget.batches_left_s() and not server.batches


def test_erasure_takes_a_cached_turn_that_reads_out_the_persons_trace(folder, server):
    said = "My guess is that they have a rare illness"
    server.reply = lambda prompt: f"One trace says: {said}"
    folder.configure(proposer=settings(server, batches=True, repairs=0))
    with folder.open() as run:
        candidate, samples = store_history(run, "ask", origin="seed"), run.results.task.samples("search")
        [sample] = [each for each in samples if "ticket 7 " in each.input]
        writer = TrialWriter(run.results.store, candidate, run.results.task.scope.setups)
        writer.add(Trial(sample, 1, Grade("ok", 0.0, said, ()), [], None, 0, 0))
        writer.flush()
        run.loop.wait(iteration.propose(run.evaluator, run.analyze(), 1, 1))
        ledger = run.budget.ledger.path
    data = folder.root / "search.csv"
    data.write_text("".join(each for each in data.read_text().splitlines(True) if sample.input not in each))
    assert Replies(ledger).matching(Mentions([said]).mask)
    Workspace(folder.root).erase(words=["search ticket 7 about"])
    assert folder.sql(f"from proposer_steps where contains(output, '{said}')") == []
    assert not Replies(ledger).matching(Mentions([said]).mask)


def test_a_stopped_search_collects_the_turn_that_it_left_in_a_batch(folder, server):
    leave_turn_open(folder, server)
    left = Workspace(folder.root).erase(words=["search ticket 7 about"], dry_run=True).left
    assert any("the proposer's conversation at the provider" in place for place in left)
    server.is_paused = False
    with folder.open() as run:
        run.loop.wait(iteration.propose(run.evaluator, run.analyze(), 1, 1))
        context = iteration.open_context(run.evaluator)
        assert context.batched_reads == [True] * (TURNS - 2) and 0 < context.idle_s < 600
    assert (server.sizes, server.requests, server.batches) == ([1] * TURNS, [], {})
    steps = folder.sql("select cost_usd, detail from proposer_steps where kind = 'model'")
    assert all(json.loads(detail)["batch"] for _, detail in steps)
    [(charged,)] = folder.sql("select sum(cost_usd) from charges where role = 'proposer'")
    assert charged == pytest.approx(server.usd) == sum(usd for usd, _ in steps)


@pytest.mark.parametrize(
    ("proposer", "is_batched"),
    [
        ({}, True),
        ({"batches": False}, False),
        ({"api_key_env": "OTHER"}, False),
        ({"headers": {"x-team": "other"}}, False),
        ({"kind": "rules"}, False),
    ],
)
def test_the_models_setting_holds_for_a_proposer_on_the_same_account(proposer, is_batched):
    model = {"provider": "anthropic", "name": CLAUDE, "batches": True}
    config = Config(task={"search": "a.csv"}, model=model, proposer={"kind": "agent"} | proposer)
    assert config.batches_proposer == is_batched
