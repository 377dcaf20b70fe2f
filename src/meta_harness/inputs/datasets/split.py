"""Seeded, stratified splitting that keeps each input in one split."""

import random
from collections import Counter
from dataclasses import dataclass

import polars as pl

from meta_harness.errors import InputError
from meta_harness.inputs.datasets.checks import is_repeat

SHARES = {"search": 0.2, "test": 0.25}
CAPS = {"search": 300, "test": 1_000}
"""Every candidate pays for each search row, and every finalist for each test row."""


@dataclass(frozen=True)
class Sizes:
    """Distinct inputs in each split. None leaves the choice to `SHARES` and `CAPS`, and the rest to train."""

    train: int | None = None
    search: int | None = None
    test: int | None = None
    seed: int = 0
    even: bool = False
    """Draws the same number of each label, not each label's share."""


def carve(frame: pl.DataFrame, names: list[str], sizes: Sizes) -> dict[str, pl.DataFrame]:
    """Deals the rows of `with_keys` to the splits `names` and a shuffled train, without exact repeats.

    Each label keeps a row in train. A row with several labels counts under its rarest.
    """
    frame = frame.filter(~is_repeat()).sample(fraction=1, shuffle=True, seed=sizes.seed)
    pool = _strata(frame.select("key", "meaning").unique("key", keep="first", maintain_order=True))
    total, rng = pool.height, random.Random(sizes.seed)
    # Many rare labels leave less to share out. Under half the usual, the label column is likely wrong.
    room = (total - pool["stratum"].n_unique()) / sum(SHARES[name] for name in names)
    base = min(total, max(room, total / 2))
    splits = {}
    for name in names:
        size = getattr(sizes, name) or max(1, min(CAPS[name], int(base * SHARES[name])))
        spare = _spread(pool, rng, sizes.even).filter(pl.col("rank") < pl.col("count") - 1)
        if spare.height < size:
            raise InputError(
                f"Too few rows for a {name} split of {size:,}: of {total:,} distinct inputs, "
                f"{spare.height:,} can be spared once each label has one in train. "
                f"Check --label and --label-separator, add rows, or lower --{name}-size."
            )
        chosen = pl.col("key").is_in(spare.bottom_k(size, by="place")["key"].implode())
        splits[name], frame, pool = frame.filter(chosen), frame.filter(~chosen), pool.filter(~chosen)
    if sizes.train is not None:
        kept = _spread(pool, rng, sizes.even).bottom_k(sizes.train, by=[pl.col("rank") > 0, "place"])
        frame = frame.filter(pl.col("key").is_in(kept["key"].implode()))
    return {"train": frame, **splits}


def _strata(pool: pl.DataFrame) -> pl.DataFrame:
    counts = dict(pool["meaning"].value_counts().rows())
    totals: Counter[str] = Counter()
    for meaning, count in counts.items():
        totals.update(dict.fromkeys(meaning.split("\n"), count))
    rarest = {meaning: min(meaning.split("\n"), key=totals.__getitem__) for meaning in counts}
    return pool.select("key", stratum=pl.col("meaning").replace(rarest))


def _spread(pool: pl.DataFrame, rng: random.Random, even: bool) -> pl.DataFrame:
    """Spaces each label's rows evenly over `place`, so that the lowest places are a stratified sample."""
    offsets = {stratum: rng.random() for stratum in pool["stratum"].unique().sort()}
    place = pl.col("rank") + pl.col("stratum").replace_strict(offsets, return_dtype=pl.Float64)
    return pool.with_columns(
        rank=pl.int_range(pl.len()).over("stratum"), count=pl.len().over("stratum")
    ).with_columns(place=place if even else place / pl.col("count"))
