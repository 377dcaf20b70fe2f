"""Inspect's `agent_bridge` on an app: bridge_inspect.py APP ROWS URL CONCURRENCY. Prints the score."""

import runpy
import sys

from inspect_ai.agent import agent, agent_bridge
from run_inspect import print_score

app, rows, url, concurrency = sys.argv[1:]
classify = runpy.run_path(app)["classify"]


@agent
def bridged():
    async def execute(state):
        async with agent_bridge(state) as bridge:
            await classify(state.messages[-1].text)
            return bridge.state

    return execute


print_score(bridged(), rows, url, concurrency)
