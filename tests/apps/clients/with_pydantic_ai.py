import asyncio

from pydantic_ai import Agent


def look_up(key: str) -> str:
    return f"found {key}"


MODELS = ("openai-chat:chat", "openai-responses:responses", "openai-responses:messages", "anthropic:messages")
AGENTS = [Agent(model, instructions="Be brief.", tools=[look_up]) for model in MODELS]


async def ask(agent, text, stream):
    if not stream:
        return (await agent.run(text)).output
    async with agent.run_stream(text) as result:
        return await result.get_output()


async def run(text):
    [answer] = set(
        await asyncio.gather(*(ask(each, text, stream) for each in AGENTS for stream in (False, True)))
    )
    return answer
