"""A candidate's helper modules and data files, in each sandbox."""

import asyncio

import pytest

from meta_harness.records import Tree
from tests.support.sessions import ScriptedHost, harness

HELPER = b"""from pathlib import Path
def table():
    return list((Path(__file__).parents[1] / "data/table.bin").read_bytes())
def fail():
    raise KeyError("x")
"""
FILES = {
    "lib/rank.py": HELPER,
    "broken.py": b"\n\ndef (",
    "data/table.bin": b"\x00\xff\r\n",
    "run.sh": b"#!/bin/sh\necho ran",
}
BODY = """
def __init__(self):
    self.first = list(open("data/table.bin", "rb").read())
def freeze(self):
    open("data/table.bin", "ab")
def solve(self, query):
    import subprocess
    from lib import rank
    here = os.path.dirname(__file__)
    return eval(query)
"""
TREE = Tree.of(harness(BODY)).changed(FILES, executable=["run.sh"])


def solve(open_session, *queries):
    async def run():
        async with open_session(TREE) as session:
            hosts = [ScriptedHost() for _ in queries]
            return [
                (await session.solve(query, host), host) for query, host in zip(queries, hosts, strict=True)
            ]

    return asyncio.run(run())


def test_helpers_are_imported_and_data_is_read_by_either_path(open_session):
    reads = [
        "self.first",
        "rank.table()",
        *(f"list(open({at}'data/table.bin', 'rb').read())" for at in ("", "here + '/' + ")),
    ]
    *read, (ran, _) = solve(open_session, *reads, "subprocess.check_output(['./run.sh'], text=True)")
    assert [outcome.output for outcome, _ in read] == [[0, 255, 13, 10]] * 4
    assert ran.output == "ran\n"


def test_no_trial_changes_the_files(open_session):
    attempts = [
        "open('data/table.bin', 'wb').write(b'x')",
        "open(here + '/new.txt', 'w').write('x')",
        "os.remove(here + '/data/table.bin')",
    ]
    *refused, (own, _), (after, _) = solve(
        open_session, *attempts, "open('own', 'w').write('x')", "rank.table()"
    )
    assert [outcome.error.split(":")[0] for outcome, _ in refused] == ["PermissionError"] * 3
    assert (own.output, after.output) == (1, [0, 255, 13, 10])


def test_nor_does_learning(open_session):
    async def run():
        async with open_session(TREE) as session:
            return await session.freeze(ScriptedHost())

    assert asyncio.run(run()).error.startswith("PermissionError")


@pytest.mark.parametrize(
    ("query", "site", "quoted"),
    [
        ("rank.fail()", "lib/rank.py:fail:5", 'File "lib/rank.py", line 5, in fail\n    raise KeyError("x")'),
        ("__import__('broken')", "broken.py:<module>:3", 'File "broken.py", line 3'),
    ],
)
def test_an_error_names_the_helper(open_session, query, site, quoted):
    [(outcome, host)] = solve(open_session, query)
    assert outcome.error_site == site
    assert quoted in "".join(step.output or "" for step in host.steps)
