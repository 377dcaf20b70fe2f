"""Nothing that a trial does reaches another."""

import asyncio

import pytest

from tests.support.sessions import ScriptedHost, harness, rows

PRELUDE = (
    "import decimal, glob, json, logging, pathlib, sqlite3, subprocess, tempfile\n"
    "def bump(path):\n"
    "    with open(path, 'a+') as file:\n"
    "        file.write('x'); file.seek(0); return len(file.read())\n"
)
# Code for `freeze`, code for `solve`, and what every trial must see.
CASES = [
    ("self.n = 0", "self.n += 1; seen = self.n", 1),
    ("self.big = list(range(50_000))", "self.big[25_000] += 1; seen = self.big[25_000]", 25_001),
    ("self.by = {'a': {'n': [0]}}", "self.by['a']['n'][0] += 1; seen = self.by['a']['n'][0]", 1),
    ("Harness.n = 0", "Harness.n += 1; seen = Harness.n", 1),
    ("self.rng = random.Random(0)", "seen = self.rng.randrange(1000)", 864),
    ("self.ids = iter(range(9))", "seen = next(self.ids)", 0),
    ("", "self.labels.append('c'); seen = len(self.labels)", 3),
    ("", "json.n = seen = getattr(json, 'n', 0) + 1", 1),
    ("", "os.environ['N'] = seen = os.environ.get('N', '') + 'x'", "x"),
    ("", "seen = sys.getrecursionlimit(); sys.setrecursionlimit(200)", 1000),
    ("", "seen = decimal.getcontext().prec; decimal.getcontext().prec = 3", 28),
    ("", "print('said'); sys.stdout.close(); os.close(1); seen = 1", 1),
    ("", "seen = bump('here')", 1),
    ("", "seen = bump(os.path.expanduser('~/home'))", 1),
    ("tempfile.gettempdir()", "seen = bump(tempfile.gettempdir() + '/temporary')", 1),
    ("", "seen = subprocess.getoutput('echo x >> $TMPDIR/child; cat $TMPDIR/child')", "x"),
    ("", "bump('mine'); self.model('x'); seen = glob.glob('../*/mine')", []),
    ("", "os.makedirs('a/b'); bump('a/b/c'); os.chmod('a', 0); seen = 1", 1),
    # Files that the harness made as it learned.
    ("bump('learned')", "seen = open('learned').read()", "x"),
    ("bump('counted')", "seen = bump('counted')", 2),
    ("self.path = tempfile.mktemp()", "seen = bump(self.path)", 1),
    ("self.folder = tempfile.mkdtemp()", "bump(self.folder + '/a'); seen = os.listdir(self.folder)", ["a"]),
    ("self.gone = tempfile.mkdtemp(); bump(self.gone + '/a')", "os.unlink(self.gone + '/a'); seen = 1", 1),
    (
        "open('ab', 'w').write('a\\nb\\n'); self.lines = open('ab')",
        "seen = self.lines.readline()",
        "a\n",
    ),
    (
        "self.nameless = tempfile.TemporaryFile(buffering=0); self.nameless.write(b'a')",
        "self.nameless.write(b'b'); self.nameless.seek(0); seen = self.nameless.read().decode()",
        "ab",
    ),
    (
        "self.db = sqlite3.connect('db'); self.db.execute('create table t as select 1'); self.db.commit()",
        "self.db.execute('insert into t values (2)'); self.db.commit(); "
        "seen = self.db.execute('select count(*) from t').fetchone()[0]",
        2,
    ),
]
SOURCE = (
    harness("""
    def learn(self, example):
        exec(example.input, globals(), {"self": self})
    def solve(self, query):
        exec(query, globals(), scope := {"self": self})
        return scope["seen"]
""")
    + PRELUDE
)


def setup(*codes):
    return [{"input": code, "label": "a"} for code in codes]


@pytest.mark.parametrize("concurrency", [1, 8])
async def test_each_trial_sees_the_trained_harness_and_nothing_else(open_session, concurrency):
    async with open_session(SOURCE, concurrency=concurrency) as session:
        assert (await session.learn(setup(*(case[0] for case in CASES)), ScriptedHost())).status == "ok"
        for _, code, expected in CASES:
            outcomes = await asyncio.gather(*(session.solve(code, ScriptedHost()) for _ in range(3)))
            assert [(each.error, each.output) for each in outcomes] == [(None, expected)] * 3, code


async def test_no_process_serves_two_trials(open_session):
    async with open_session(SOURCE) as session:
        pids = [(await session.solve("seen = os.getpid()", ScriptedHost())).output for _ in range(20)]
    assert len(set(pids)) == 20


async def test_a_trial_cannot_write_beside_its_folder(open_session):
    async with open_session(SOURCE) as session:
        for path in ("../left", "../../left"):
            outcome = await session.solve(f"seen = bump({path!r})", ScriptedHost())
            assert outcome.error.endswith(repr(path))


async def test_files_do_not_add_up_to_the_memory_limit(open_session):
    code = "open(f'{os.getpid()}', 'wb').write(b'x' * (40 << 20)); seen = 1"
    async with open_session(SOURCE, memory_mb=200) as session:
        outcomes = await asyncio.gather(*(session.solve(code, ScriptedHost()) for _ in range(12)))
    assert [outcome.output for outcome in outcomes] == [1] * 12


@pytest.mark.parametrize("sandbox_config", ["docker"], indirect=True)
async def test_shared_memory_works_and_is_not_passed_on(open_session):
    pool = "import multiprocessing\nwith multiprocessing.Pool(2) as pool: seen = pool.map(abs, [-1, -2])"
    async with open_session(SOURCE) as session:
        for code, expected in [("seen = bump('/dev/shm/left')", 1), (pool, [1, 2])] * 2:
            assert (await session.solve(code, ScriptedHost())).output == expected


async def test_the_learner_is_not_changed_by_trials_between_its_rows(open_session):
    async with open_session(SOURCE) as session:
        for row in range(1, 4):
            await session.learn(setup("bump('rows')"), ScriptedHost())
            assert (await session.solve("seen = bump('rows')", ScriptedHost())).output == row + 1


async def test_a_thread_of_the_learner_does_not_change_what_trials_see(open_session):
    ticking = (
        "def tick(self=self):\n    while True: self.n += 1; time.sleep(0.001)\n"
        "self.n = 0; threading.Thread(target=tick, daemon=True).start()"
    )
    async with open_session(SOURCE) as session:
        await session.learn(setup(ticking), ScriptedHost())
        outcomes = [await session.solve("time.sleep(0.02); seen = self.n", ScriptedHost()) for _ in range(3)]
    assert outcomes[0].status == "ok"
    assert outcomes == [outcomes[0]] * 3


async def test_a_cancelled_trial_leaves_the_learners_files_as_they_were(open_session):
    async with open_session(SOURCE) as session:
        await session.learn(setup("bump('n')"), ScriptedHost())
        host = ScriptedHost(delay_s=60)
        solving = asyncio.create_task(session.solve("bump('n'); self.model('x')", host))
        while not host.calls:
            await asyncio.sleep(0.01)
        solving.cancel()
        await asyncio.wait([solving])
        assert (await session.solve("seen = open('n').read()", ScriptedHost())).output == "x"
        assert (await session.learn(rows(0), ScriptedHost())).status == "ok"
