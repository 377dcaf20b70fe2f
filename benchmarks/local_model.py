"""The local provider against plain one-at-a-time calls, and whether its replies depend on their company.

    python benchmarks/local_model.py TRAIN.csv [SAMPLES]

TRAIN.csv has the columns `text` and `category`, as Banking77's does. The plain calls run the same int8
model on every core, each reading its whole prompt, and always write freely.
"""

import asyncio
import csv
import os
import random
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import ctranslate2

from meta_harness.core.config.model import ModelConfig
from meta_harness.models.base import ModelRequest
from meta_harness.models.local import LocalProvider, install
from meta_harness.models.local.engine import ChatFormat

INSTRUCTION = (
    "Route a bank customer's message.\n\nClassify the last text. Reply with its label and nothing else."
)


def workloads(rows: list[dict[str, str]], samples: int) -> dict[str, list[ModelRequest]]:
    labels = tuple(sorted({row["category"] for row in rows}))

    def requests(listed: tuple[str, ...], shots: int) -> list[ModelRequest]:
        rng = random.Random(0)
        pool = [row for row in rows if row["category"] in (listed or labels)]
        built = []
        for _ in range(samples):
            query, *examples = rng.sample(pool, shots + 1)
            parts = [INSTRUCTION, *([f"Labels: {'; '.join(listed)}"] if listed else [])]
            parts += [f"Text: {row['text']}\nLabel: {row['category']}" for row in examples]
            prompt = "\n\n".join([*parts, f"Text: {query['text']}\nLabel:"])
            built.append(ModelRequest(({"role": "user", "content": prompt},), 16, stop=("\n",)))
        return built

    return {
        "77 labels, no examples": requests(labels, 0),
        "77 labels, 5 examples": requests(labels, 5),
        "77 labels as choices, 5 examples": [replace(r, choices=labels) for r in requests(labels, 5)],
        "20 labels, 5 examples": requests(labels[:20], 5),
        "no labels, 5 examples": requests((), 5),
    }


def plain(requests: list[ModelRequest]) -> None:
    folder = install(ModelConfig().name)
    chat = ChatFormat(folder)
    generator = ctranslate2.Generator(str(folder), compute_type="int8", intra_threads=os.cpu_count())
    for request in requests:
        generator.generate_batch(
            [list(map(str, chat.prompt(request)[0]))],
            include_prompt_in_result=False,
            max_length=request.max_tokens,
            suppress_sequences=[[str(chat.anchor)]],
            callback=lambda step: "\n" in chat.decode([step.token_id]),
        )


async def provided(requests: list[ModelRequest], concurrency: int) -> list[str]:
    provider = LocalProvider(ModelConfig(concurrency=concurrency))
    slots = asyncio.Semaphore(concurrency)

    async def call(request: ModelRequest) -> str:
        async with slots:
            return (await provider.complete(request)).text

    try:
        return await asyncio.gather(*map(call, requests))
    finally:
        await provider.close()


def timed(work: Callable[[], object]) -> tuple[object, float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    return work(), time.perf_counter() - wall, time.process_time() - cpu


def compare(name: str, requests: list[ModelRequest]) -> None:
    count = len(requests)
    _, plain_wall, plain_cpu = timed(lambda: plain(requests))
    together, wall, cpu = timed(lambda: asyncio.run(provided(requests, 16)))
    alone = asyncio.run(provided(requests[::-1], 1))[::-1]
    changed = sum(a != b for a, b in zip(together, alone, strict=True))
    print(
        f"{name}: {count / wall:.1f} samples/s, {cpu / count:.2f} CPU s each; {plain_wall / wall:.1f}x plain "
        f"by clock, {plain_cpu / cpu:.1f}x by CPU; {changed}/{count} replies change alone and reversed",
        flush=True,
    )


if __name__ == "__main__":
    install(ModelConfig().name)
    with Path(sys.argv[1]).open(newline="", encoding="utf-8") as file:
        table = list(csv.DictReader(file))
    for title, workload in workloads(table, int(sys.argv[2]) if sys.argv[2:] else 48).items():
        compare(title, workload)
