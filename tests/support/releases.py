"""A workspace with two harnesses that call no model, and a client for its server."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp
import pytest
from click.testing import CliRunner

from meta_harness import release
from meta_harness.cli import cli
from meta_harness.serving.server import serving
from meta_harness.store.login import serve_token
from meta_harness.workspace import Workspace

GUESS = """
def solve(self, query):
    return {"label": "billing", "by": "guess"}
"""
RECALL = """
def solve(self, query):
    known = {example.input.split()[-1]: example.label for example in self.examples}
    return {"label": known.get(query.split()[-1], "billing").upper(), "by": "recall"}
"""


@pytest.fixture
def pair(folder):
    """`guess` is right a third of the time, and `recall` always, from its train rows."""
    folder.evaluate("guess", GUESS)
    folder.evaluate("recall", RECALL)
    return folder


def promote(folder, name, **options):
    return release.promote(Workspace(folder.root), name, **options)


def command(folder, *arguments):
    """Runs the command line in this process, and returns what it printed."""
    return (
        CliRunner().invoke(cli, ["-C", str(folder.root), *map(str, arguments)], catch_exceptions=False).stdout
    )


class Client:
    def __init__(self, url, session):
        self.url, self.session = url, session

    async def send(self, method, path, **options):
        async with self.session.request(method, self.url + path, **options) as reply:
            is_json = reply.content_type == "application/json"
            return reply.status, await (reply.json() if is_json else reply.text())

    async def predict(self, text, **options):
        return await self.send("POST", "/predict", json={"input": text}, **options)

    async def label(self, **body):
        return await self.send("POST", "/labels", json=body)

    async def until(self, status, text):
        async with asyncio.timeout(60):
            while (reply := await self.predict(text))[0] != status:
                await asyncio.sleep(0.1)
        return reply[1]


def bearer(folder):
    workspace = Workspace(folder.root)
    return {"Authorization": f"Bearer {serve_token(workspace.layout, workspace.config.serve)}"}


@asynccontextmanager
async def served(folder, *, logged_in=True):
    headers = bearer(folder) if logged_in else {}
    async with serving(Workspace(folder.root)) as url, aiohttp.ClientSession(headers=headers) as session:
        yield Client(url, session)
