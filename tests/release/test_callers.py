"""A server with no token, beside a `command` proposer."""

import asyncio
import json
from asyncio import to_thread
from urllib.parse import urlsplit

from meta_harness import search
from meta_harness.workspace import Workspace
from tests.support.prefect import eventually
from tests.support.releases import promote, served

# Asks once from its own process and once from an orphan, then waits to be let go.
PROPOSER = r"""
ask() {
    exec 3<>/dev/tcp/127.0.0.1/$0
    printf '%s HTTP/1.0\r\nHost: 127.0.0.1\r\nContent-Length: %s\r\n\r\n%s' "$1" ${#2} "$2" >&3
    head -n 1 <&3 | cut -d ' ' -f 2 >> statuses
}
ask 'GET /' ''
ask 'POST /labels' '{"input": "made up", "label": "login"}'
( (sleep 0.1; ask 'POST /predict' '{"input": "made up"}'; touch asked) & )
until [ -e done ]; do sleep 0.05; done
"""


async def test_the_proposer_is_refused_while_others_are_answered(folder, model):
    await to_thread(folder.evaluate, "ask")
    await to_thread(promote, folder, "ask")
    view = folder.root / "view"

    def propose():
        with folder.run() as run:
            search.propose(run, 1, 1)

    async with served(folder) as client:
        command = ["bash", "-c", PROPOSER, str(urlsplit(client.url).port)]
        folder.configure(proposer={"kind": "command", "command": command, "repairs": 0, "timeout_s": 60})
        turn = asyncio.create_task(to_thread(propose))
        try:
            await to_thread(eventually, (view / "asked").exists, 30)
            assert (view / "statuses").read_text().split() == ["403"] * 3
            replies = await asyncio.gather(*(client.predict("my parcel") for _ in range(4)))
            assert [status for status, _ in replies] == [200] * 4
            assert (await client.send("GET", "/api/trace?candidate=ask"))[0] == 200
        finally:
            (view / "done").touch()
            await turn
    assert folder.sql("from labels") == [] and not any("made up" in prompt for prompt in model.prompts)


async def test_the_notice_of_a_killed_search_counts_for_nothing(folder):
    async with served(folder) as client:
        # Every process descends from the first.
        (Workspace(folder.root).layout.servers / "proposer.json").write_text(json.dumps({"pid": 1}))
        assert (await client.send("GET", "/absent"))[0] == 404
