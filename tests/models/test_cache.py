import asyncio
import subprocess
import sys

import pytest

from meta_harness.errors import MetaHarnessError
from meta_harness.store.ledger import Charge, Ledger
from tests.support.gateways import ask, charges_in

CHARGE = Charge(0.0, "run", 0, "model", "c", "search", "m", 1, 2, 0.5)


async def test_a_hit_has_todays_price_and_no_charge(open_gateway, call_ledger):
    first = await ask(open_gateway())
    again = await ask(open_gateway(price={"input": 2, "output": 4}, caps={"usd": 0}))
    assert (again.reply, again.cached, again.cost_usd) == (first.reply, True, 2 * first.cost_usd)
    assert len(charges_in(call_ledger)) == 1


async def test_what_makes_a_call_another(open_gateway):
    gateway = open_gateway()
    await ask(gateway)
    for options in ({"repeat": 1}, {"draw": 1}, {"fresh": True}, {"fresh": True}):
        assert not (await ask(gateway, options=options)).cached
    for settings in ({"name": "other"}, {"settings": {"seed": 1}}, {"provider": "anthropic"}):
        assert not (await ask(open_gateway(**settings))).cached
    assert (await ask(gateway, options={"candidate": "other"})).cached


async def test_identical_calls_are_made_once_whoever_leaves(open_gateway, echo_server):
    gateway, echo_server.latency_s = open_gateway(), 0.1
    first, *others = [asyncio.create_task(ask(gateway)) for _ in range(5)]
    await asyncio.sleep(0)
    first.cancel()
    assert [each.reply.text for each in await asyncio.gather(*others)] == ["hello"] * 4
    assert len(echo_server.requests) == 1


@pytest.mark.parametrize("close", [True, False])
async def test_cancelling_keeps_what_was_sent_and_sends_no_more(open_gateway, echo_server, close):
    gateway, echo_server.latency_s = open_gateway(concurrency=1), 0.5
    tasks = [asyncio.create_task(ask(gateway, f"p{n}")) for n in range(5)]
    while not echo_server.requests:
        await asyncio.sleep(0.001)
    for task in tasks:
        task.cancel()
    await (gateway.close() if close else ask(gateway, "behind them"))
    assert (await ask(open_gateway(), "p0")).cached
    assert "p1" not in echo_server.prompts


async def test_a_full_disk_stops_the_spending(open_gateway, echo_server, call_ledger):
    gateway = open_gateway()
    await ask(gateway)
    call_ledger._db.execute("PRAGMA max_page_count = 1")
    echo_server.reply = lambda _: "x" * 4000
    for prompt in ("a", "b"):
        with pytest.raises(MetaHarnessError, match="free space"):
            await ask(gateway, prompt)
    assert len(echo_server.requests) == 2
    assert (await ask(gateway)).cached


def test_an_interrupted_export_repeats_its_batch(call_ledger):
    seen = []

    def crash(name, rows):
        seen.append((name, rows))
        raise KeyboardInterrupt

    call_ledger.record(CHARGE)
    with pytest.raises(KeyboardInterrupt):
        call_ledger.export(crash)
    call_ledger.record(CHARGE._replace(at=1.0))
    call_ledger.export(lambda *batch: seen.append(batch))
    assert seen[0] == seen[1] and [rows[0].at for _, rows in seen] == [0, 0, 1]
    assert charges_in(call_ledger) == []


def test_replies_and_charges_agree_after_a_kill(tmp_path):
    script = f"""
import itertools, pathlib, sys
from meta_harness.models.base import ModelReply
from meta_harness.store.ledger import Charge, Ledger
ledger = Ledger(pathlib.Path(sys.argv[1]))
for n in itertools.count():
    ledger.record({CHARGE!r}, (b"%d" % n, ModelReply("x", 1, 2)))
    if n == 200:
        print(flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "db"], stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        writer.kill()
    with Ledger(tmp_path / "db") as ledger:
        paid = len(charges_in(ledger))
        assert paid > 200 and ledger.lookup(b"%d" % (paid - 1)) and not ledger.lookup(b"%d" % paid)
