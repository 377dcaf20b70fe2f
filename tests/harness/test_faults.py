import asyncio
from contextlib import asynccontextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meta_harness.core.config.search import SandboxConfig
from meta_harness.errors import BudgetExhaustedError, SandboxError
from meta_harness.harness import wire
from meta_harness.records import Tree
from meta_harness.runtime.session import HarnessSession
from tests.support.sessions import TASK, ScriptedHost, harness, rows

local_only = pytest.mark.parametrize("sandbox_config", ["local"], indirect=True)

# Each query is the code to run, so one session serves many faults.
OBEDIENT = harness("""
    def solve(self, query):
        scope = {"self": self, "result": len(self.examples), **globals()}
        exec(query, scope)
        return scope["result"]
    def learn(self, example):
        self.examples.append(self.model(example.input))
""")


async def solve_all(session, queries, **host):
    hosts = [ScriptedHost(**host) for _ in queries]
    return await asyncio.gather(*map(session.solve, queries, hosts)), hosts


async def test_a_fault_loses_only_its_sample(open_session):
    faults = {
        "while True: pass": ("timeout", "more than 1 s"),
        "signal.signal(signal.SIGUSR2, signal.SIG_IGN); time.sleep(99)": ("timeout", "more than 1 s"),
        "os._exit(0)": ("error", "status 0"),
        "sys.exit(2)": ("error", "SystemExit: 2"),
        "import ctypes; ctypes.string_at(0)": ("error", "SIGSEGV"),
        "while True: self.model('again')": ("timeout", "more than 5 requests"),
    }
    queries = [f"print('said'); os.write(2, b'raw\\xff')\n{code}" for code in faults]
    async with open_session(OBEDIENT, timeout_s=1, max_requests=5) as session:
        outcomes, hosts = await solve_all(session, queries + ["self.model('x')"] * 20)
    for (status, error), outcome, host in zip(faults.values(), outcomes, hosts, strict=False):
        assert outcome.status == status
        assert error in outcome.error
        assert host.output("stdout") == "said\n"
        assert host.output("stderr").startswith("raw\ufffd")
    assert outcomes[0].error_site == "solve:5"
    assert len(hosts[5].calls) == 5
    assert all(outcome.status == "ok" for outcome in outcomes[len(faults) :])
    assert not any(host.steps for host in hosts[len(faults) :])


async def test_memory_counts_only_against_a_sample_that_overruns_alone(open_session):
    heavy = "held = b'x' * (120 << 20); self.model('x')"
    greedy = "held = []\nfor _ in range(100): held.append(b'x' * (10 << 20)); time.sleep(0.01)"
    async with open_session(OBEDIENT, memory_mb=256) as session:
        outcomes, hosts = await solve_all(session, [heavy] * 3 + [greedy, "pass"], delay_s=0.5)
    assert [outcome.status for outcome in outcomes] == ["ok", "ok", "ok", "oom", "ok"]
    assert any(host.restarts for host in hosts[:3])


@pytest.mark.parametrize("ending", ["pass", "os._exit(1)"])
async def test_children_die_with_their_sample(open_session, ending):
    daemon = (
        "ready, tell = os.pipe()\n"
        "if not os.fork():\n"
        "    os.setsid()\n"
        "    if os.fork(): os._exit(0)\n"
        "    os.write(tell, b'%d' % os.getpid()); time.sleep(99)\n"
        f"print(int(os.read(ready, 99)))\n{ending}"
    )
    async with open_session(OBEDIENT) as session:
        await session.solve(daemon, host := ScriptedHost())
        pid = int(host.output("stdout"))
        outcome = await session.solve(f"for _ in range(500): os.getsid({pid}); time.sleep(0.01)", host)
    assert outcome.error.startswith("ProcessLookupError")


async def test_a_dead_sandbox_is_taught_again_and_only_the_guilty_sample_is_lost(open_session):
    async with open_session(OBEDIENT) as session:
        await session.learn(rows(3), teacher := ScriptedHost())
        guilty = "self.model('x'); os.kill(os.getppid(), signal.SIGTERM); time.sleep(99)"
        innocent = "self.model('x'); self.model('y')"
        outcomes, hosts = await solve_all(session, [innocent, guilty, innocent], delay_s=0.2)
        outcomes.append(await session.solve("pass", ScriptedHost()))
    assert [outcome.output for outcome in outcomes] == [3, None, 3, 3]
    assert outcomes[1].status == "error"
    assert (hosts[0].restarts, len(hosts[0].calls)) == (1, 2)
    assert (teacher.restarts, len(teacher.calls)) == (2, 3)


async def test_a_sandbox_that_cannot_restart_is_not_the_candidates_fault(local_sandbox):
    class Once:
        name, python, used = "local", local_sandbox.python, False

        @asynccontextmanager
        async def spawn(self, command):
            if self.used:
                raise SandboxError("the engine is gone")
            self.used = True
            async with local_sandbox.spawn(command) as self.process:
                yield self.process

    sandbox = Once()
    async with asyncio.timeout(30):
        with pytest.raises(SandboxError, match="engine is gone"):
            async with HarnessSession(sandbox, SandboxConfig(), Tree.of(OBEDIENT), task=TASK) as session:
                await session.load(ScriptedHost())
                host = ScriptedHost(lambda _: sandbox.process.close_stdin() or "")
                await session.solve("self.model('x'); time.sleep(99)", host)


@local_only
async def test_the_clock_stops_for_the_host_and_starts_again_for_each_row(open_session):
    source = harness("""
        def learn(self, example):
            time.sleep(99 if example.input == "stuck" else 0.2)
            self.model("x")
    """)
    async with open_session(source, timeout_s=0.6, max_requests=1) as session:
        assert (await session.learn(rows(4), ScriptedHost())).status == "ok"
        assert (await session.solve("q", ScriptedHost(delay_s=0.9))).status == "ok"
        outcome = await session.learn([{"input": "stuck", "label": "a"}], ScriptedHost())
    assert (outcome.status, outcome.error_site) == ("timeout", "learn:4")


@local_only
async def test_learning_that_the_host_broke_off_leaves_no_trace(open_session):
    def reply(arguments):
        if arguments["messages"][0]["content"] == "text 2":
            raise BudgetExhaustedError("spent")
        return ""

    async with open_session(OBEDIENT) as session:
        await session.learn(rows(1), ScriptedHost())
        with pytest.raises(BudgetExhaustedError):
            await session.learn(rows(3), ScriptedHost(reply))
        assert (await session.solve("pass", ScriptedHost())).output == 1


@local_only
async def test_few_heavy_samples_run_at_once_but_many_that_wait(open_session):
    heavy = (
        "began, end = time.monotonic(), time.process_time() + 0.02\n"
        "while time.process_time() < end: pass\nresult = [began, time.monotonic()]"
    )
    async with open_session(OBEDIENT, concurrency=32) as session:
        session._admission.cores = 2
        outcomes, _ = await solve_all(session, [heavy] * 32)
        spans = [outcome.output for outcome in outcomes]
        assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) <= 12
        barrier = asyncio.Barrier(32)

        class Together(ScriptedHost):
            async def call(self, service, arguments):
                await barrier.wait()

        outcomes = await asyncio.gather(*(session.solve("self.request('x')", Together()) for _ in range(32)))
        assert {outcome.status for outcome in outcomes} == {"ok"}


@local_only
async def test_a_sample_starved_by_the_others_is_run_again(open_session):
    # One core is shared by twelve, which all start computing when the host answers.
    code = (
        "os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1]); self.request('x')\n"
        "end = time.process_time() + 0.15\nwhile time.process_time() < end: pass"
    )
    barrier = asyncio.Barrier(12)

    class Together(ScriptedHost):
        async def call(self, service, arguments):
            if not self.restarts:
                await barrier.wait()

    hosts = [Together() for _ in range(12)]
    async with open_session(OBEDIENT, concurrency=12, timeout_s=1.2) as session:
        session._admission.cores = 1
        outcomes = await asyncio.gather(*(session.solve(code, host) for host in hosts))
    assert {outcome.status for outcome in outcomes} == {"ok"}
    assert any(host.restarts for host in hosts)


@local_only
async def test_what_cannot_be_sent_is_refused_with_a_message(open_session):
    nested = "result = []\nfor _ in range({}): result = [result]"
    results = ["result = float('nan')", "result = {1}", "result = 'x' * (2 << 20)", "result = 10 ** 400"]
    results += ["result = []; result.append(result)", nested.format(100), nested.format(5000)]
    requests = ["self.model(object())", nested.format(100) + "\nself.model(result)"]
    async with open_session(OBEDIENT) as session:
        outcomes, _ = await solve_all(session, results)
        assert all(outcome.status == "invalid_output" and outcome.error for outcome in outcomes)
        outcomes, _ = await solve_all(session, requests)
        assert all(outcome.error.startswith("RequestError") for outcome in outcomes)
        surrogate = (
            "print('\\ud800', file=sys.stderr); self.log('x', '\\ud800'); result = self.model('\\ud800')"
        )
        assert (await session.solve(surrogate, ScriptedHost())).output == "?"


@local_only
async def test_traces_are_bounded_and_say_so(open_session):
    floods = [
        "for _ in range(5000): print('x' * 1000)",
        "for n in range(5000): self.log('n', n)",
        "for n in range(500): self.log('n', 'x' * 10**6)",
    ]
    async with open_session(OBEDIENT) as session:
        outcomes, hosts = await solve_all(session, floods)
    assert {outcome.status for outcome in outcomes} == {"ok"}
    for host in hosts:
        assert "[truncated" in host.steps[-1].output
        assert len(host.steps) <= wire.MAX_STEPS + 1
        assert sum(len(step.output) for step in host.steps) <= wire.MAX_TRACE_CHARS + 100


@local_only
async def test_malformed_messages_lose_only_their_sample(open_session):
    messages = [
        b"\xff",
        b"7",
        b"[]",
        b"[" * 5000,
        b'["progress",[["model","forged","reply",0]],0]',
        b'["progress",[["state",{},null,0]],0]',
        b'["progress",[["retrieve","q",[1],0]],0]',
        b'["call",[],0,1,"model",[]]',
        b'["done",[],0,null,["ok",null,null,null]]',
        b'["done",[],0,7,null]',
    ]
    write = "os.write(self._services._descriptor, {!r} + b'\\n'); time.sleep(99)"
    endless = "while True: os.write(self._services._descriptor, b'x' * 2**20)"
    async with open_session(OBEDIENT) as session:
        outcomes, hosts = await solve_all(session, [*map(write.format, messages), endless, "pass"])
    assert all("malformed" in outcome.error for outcome in outcomes[:-1])
    assert outcomes[-1].status == "ok"
    assert {step.kind for host in hosts for step in host.steps} <= {"traceback"}


@given(st.lists(st.tuples(st.integers(0, 2**32 - 1), st.integers(0, 6), st.binary())), st.integers(1, 40))
def test_frames_survive_any_split(frames, size):
    data = b"".join(wire.frame(*frame) for frame in frames)
    buffer, taken = bytearray(), []
    for start in range(0, len(data), size):
        buffer += data[start : start + size]
        taken += wire.take_frames(buffer)
    assert (taken, buffer) == (frames, b"")
