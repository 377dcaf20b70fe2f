"""Three writers that work, compact, remove, push, pull and fail in a random order."""

import os
import random
import sqlite3
from contextlib import closing, suppress
from itertools import count

import pyarrow.compute as pc
import pytest

from meta_harness.records import Candidate, Tree
from meta_harness.store.compaction import Edit, compact_tables, rewrite_tables
from meta_harness.store.history import commit_candidate, read_branches
from meta_harness.store.ledger import Charge, Ledger
from meta_harness.store.remote.manifest import HEAD, get_object, read_head, read_index
from tests.remote.copies import Copy, MemoryBucket

SEEDS = range(int(os.environ.get("META_HARNESS_INTERLEAVINGS", "1")))
"""Set that variable to try more."""


class Killed(BaseException):
    pass


class Team:
    """Does each thing in one copy, and notes what all copies must have in the end."""

    def __init__(self, folder, seed):
        self.random, self.ids, self.bucket = random.Random(seed), count(1), MemoryBucket()
        self.copies = [Copy(folder / name, self.bucket) for name in "abc"]
        self.trials, self.requests, self.erased, self.versions, self.paid = set(), set(), set(), set(), []
        self.copies[0].push()
        for copy in self.copies[1:]:
            copy.pull()

    def trial(self, copy):
        sample = f"s{self.random.randrange(8)}"
        if (sample,) in copy.rows("trials", "sample_id"):
            return
        row = {"candidate": "seed", "version": "v", "setup": "s", "dataset": "main", "split": "search"}
        row |= {"sample_id": sample, "repeat": 0, "trial_id": next(self.ids)}
        copy.store.append("steps", [row | {"step": step} for step in range(2)])
        copy.store.append("trials", [row])
        self.trials.add(sample)

    def call(self, copy):
        number = next(self.ids)
        with Ledger(copy.layout.ledger) as ledger:
            charge = Charge(number, "run", 0, "model", "seed", "search", "m", 1, 1, float(number))
            ledger.record(charge, (b"%d" % number, f"reply-{number}-end"))
        copy.store.append("requests", [{"request_id": str(number)}])
        self.paid.append((number,))
        self.requests.add(number)

    def iterate(self, copy):
        number = next(self.ids)
        iteration = max(copy.rows("iterations", "iteration"), default=(0,))[0] + 1
        serial = max(copy.rows("candidates", "serial"), default=(0,))[0] + 1
        candidate = Candidate(f"idea{iteration}", Tree.of(f"# {number}"), origin="agent", iteration=iteration)
        row = {"serial": serial, "candidate": candidate.name, "version": candidate.version, "origin": "agent"}
        row |= {"commit": commit_candidate(copy.layout.history, candidate, serial, None, None)}
        row |= {"iteration": iteration, "created_at": number, "hypothesis": str(number)}
        copy.store.append("candidates", [row], name=f"{serial:06}")
        row = {"iteration": iteration, "started_at": number, "run_id": str(number)}
        copy.store.append("iterations", [row], name=f"{iteration:06}")
        self.versions.add((candidate.version,))

    def compact(self, copy):
        compact_tables(copy.store.generations)

    def remove(self, copy):
        for (request,) in self.random.sample(rows := copy.rows("requests", "request_id"), min(1, len(rows))):
            rewrite_tables(
                copy.store.generations,
                {"requests": Edit(lambda rows, request=request: pc.equal(rows["request_id"], request))},
            )
            with closing(sqlite3.connect(copy.layout.ledger)) as ledger, ledger:
                ledger.execute("DELETE FROM replies WHERE key = ?", (request.encode(),))
            self.erased.add(int(request))

    def push(self, copy):
        copy.push()

    def pull(self, copy):
        copy.pull()

    def race(self, copy):
        """Another's push lands just before this one's."""
        other = self.random.choice([each for each in self.copies if each is not copy])

        def overtake(verb, key):
            if (verb, key) == ("put", HEAD):
                self.bucket.before = lambda *_: None
                self.call(other)
                other.push()

        self.bucket.before = overtake
        copy.push()
        self.bucket.before = lambda *_: None

    def die(self, copy):
        """Just before or just after its push takes effect."""

        def kill(verb, key):
            if (verb, key) == ("put", HEAD):
                raise Killed

        setattr(self.bucket, moment := self.random.choice(["before", "after"]), kill)
        with suppress(Killed):
            copy.push()
        setattr(self.bucket, moment, lambda *_: None)


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_lost_doubled_or_brought_back(tmp_path, seed):
    team = Team(tmp_path, seed)
    weights = {"trial": 4, "call": 4, "iterate": 3, "compact": 3, "remove": 2, "push": 3, "pull": 2}
    weights |= {"race": 1, "die": 1}
    for action in team.random.choices(list(weights), list(weights.values()), k=45):
        getattr(team, action)(team.random.choice(team.copies))
    for copy in team.copies:
        copy.push()

    kept = sorted(map(str, team.requests - team.erased))
    for copy in (*team.copies, Copy(tmp_path / "new", team.bucket)):
        copy.pull()
        assert copy.push().files == 0
        assert copy.rows("trials", "sample_id") == [(sample,) for sample in sorted(team.trials)]
        assert copy.rows("steps", "trial_id") == sorted(copy.rows("trials", "trial_id") * 2)
        assert copy.rows("charges", "cost_usd") == team.paid
        assert copy.rows("requests", "request_id") == [(request,) for request in kept]
        with closing(sqlite3.connect(copy.layout.ledger)) as ledger:
            assert sorted(key.decode() for (key,) in ledger.execute("SELECT key FROM replies")) == kept
        assert copy.rows("candidates", "version") == sorted(team.versions)
        numbers = [(number,) for number in range(1, len(team.versions) + 1)]
        assert copy.rows("candidates", "serial") == copy.rows("iterations", "iteration") == numbers
        assert copy.rows("candidates", "iteration", "hypothesis") == copy.rows(
            "iterations", "iteration", "run_id"
        )
        heads = [branch[-1] for branch in read_branches(copy.layout.history, live=False)]
        assert copy.rows("candidates", "candidate", "commit", "serial") == sorted(
            (head.subject, head.commit, int(head.trailers["Serial"])) for head in heads
        )

    head, _ = read_head(team.bucket)
    names = team.bucket.list("objects")
    assert names == read_index(team.bucket, head).objects() | {head.index}
    stored = b"".join(get_object(team.bucket, name) for name in names)
    assert {n for n in team.requests if b"reply-%d-end" % n in stored} == team.requests - team.erased
