"""The local provider on the real default model."""

import asyncio

import pytest

from meta_harness.core.config import ModelConfig
from meta_harness.errors import ProviderRefusedError
from meta_harness.models.base import ModelRequest
from meta_harness.models.local import LocalProvider

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin"}
SYSTEM = "You teach geography to children. Answer each question truly, in as few words as you can. " * 3


def ask(country, max_tokens=12, **fields):
    question = f"What is the capital of {country}?"
    return ModelRequest(({"role": "user", "content": question},), max_tokens, **fields)


@pytest.fixture
async def provider(missing):
    provider = LocalProvider(ModelConfig())
    try:
        await provider.prepare()
    except ProviderRefusedError as error:
        if not str(error).startswith("Cannot download"):
            raise
        missing(str(error))
    yield provider
    await provider.close()


async def test_it_answers_freely_and_from_choices(provider):
    reply = await provider.complete(ask("France"))
    assert "Paris" in reply.text
    assert reply.stop_reason == "end"
    choices = tuple(f"The capital is {city}" for city in CAPITALS.values())
    replies = await asyncio.gather(*(provider.complete(ask(name, choices=choices)) for name in CAPITALS))
    assert tuple(reply.text for reply in replies) == choices


async def test_a_reply_depends_on_neither_company_nor_order(provider):
    countries = ["Peru", "Chad", "Mali", "Iran", "Cuba", "Papua New Guinea"]
    calls = [ask(country, system=SYSTEM) for country in countries]
    alone = [await provider.complete(call) for call in calls]
    assert await asyncio.gather(*map(provider.complete, reversed(calls))) == alone[::-1]
