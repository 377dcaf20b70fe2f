"""Inspect's `agent_bridge` on an app: bridge_inspect.py APP ROWS URL CONCURRENCY. Prints the score."""

import runpy
import sys

from inspect_ai import Task, eval
from inspect_ai.agent import agent, agent_bridge
from inspect_ai.dataset import FieldSpec, json_dataset
from inspect_ai.scorer import match

app, rows, url, concurrency = sys.argv[1:]
classify = runpy.run_path(app)["classify"]


@agent
def bridged():
    async def execute(state):
        async with agent_bridge(state) as bridge:
            await classify(state.messages[-1].text)
            return bridge.state

    return execute


task = Task(
    json_dataset(rows, FieldSpec(input="text", target="label")), solver=bridged(), scorer=match("exact")
)
(log,) = eval(
    task,
    model="openai-api/loopback/instant",
    model_base_url=f"{url}/v1",
    max_connections=int(concurrency),
    display="none",
    log_dir="inspect-logs",
)
print(log.results.scores[0].metrics["accuracy"].value)
