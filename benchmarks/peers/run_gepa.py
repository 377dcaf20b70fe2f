"""GEPA on LiteLLM, with scripted reflections: run_gepa.py ROWS URL CONCURRENCY ITERATIONS CALLS.

Its validation set is cut to make CALLS calls, or a few fewer. Prints its calls, candidates and score.
"""

import json
import sys
from itertools import count
from pathlib import Path

import gepa
from gepa.adapters.default_adapter.default_adapter import DefaultAdapter

MINIBATCH = 3

url, (concurrency, iterations, calls) = sys.argv[2], map(int, sys.argv[3:])
rows = [
    {"input": row["text"], "answer": row["label"], "additional_context": {}}
    for row in map(json.loads, Path(sys.argv[1]).read_text().splitlines())
]
wordings = count(1)
result = gepa.optimize(
    {"prompt": "Wording 0."},
    rows,
    rows[: (calls - 2 * MINIBATCH * iterations) // (iterations + 1)],
    adapter=DefaultAdapter(
        "openai/instant",
        max_litellm_workers=concurrency,
        litellm_batch_completion_kwargs={"api_base": f"{url}/v1", "api_key": "none"},
    ),
    reflection_lm=lambda _: f"```\nWording {next(wordings)}.\n```",
    reflection_minibatch_size=MINIBATCH,
    # The model has one answer, so every wording ties. Each is to be scored all the same.
    acceptance_criterion="improvement_or_equal",
    skip_perfect_score=False,
    stop_callbacks=lambda state: len(state.program_candidates) > iterations,
)
print(result.total_metric_calls, len(result.candidates), max(result.val_aggregate_scores))
