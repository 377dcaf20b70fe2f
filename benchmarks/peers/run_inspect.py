"""Inspect's `eval`, with traces and no sandbox: run_inspect.py ROWS URL CONCURRENCY. Prints the score."""

import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import FieldSpec, json_dataset
from inspect_ai.scorer import match
from inspect_ai.solver import generate


def print_score(solver, rows, url, concurrency):
    dataset = json_dataset(rows, FieldSpec(input="text", target="label"))
    (log,) = eval(
        Task(dataset, solver=solver, scorer=match("exact")),
        model="openai-api/loopback/instant",
        model_base_url=f"{url}/v1",
        max_connections=int(concurrency),
        display="none",
        log_dir="inspect-logs",
    )
    print(log.results.scores[0].metrics["accuracy"].value)


if __name__ == "__main__":
    print_score(generate(), *sys.argv[1:])
