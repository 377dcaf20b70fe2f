"""Terms from the store."""

from collections.abc import Sequence

import numpy as np

from meta_harness.analysis.connection import Analysis, named_query
from meta_harness.evaluation.statistics.terms import Terms


def load_terms(
    analysis: Analysis, candidates: Sequence[str], split: str, metric: str, sample_ids: Sequence[str]
) -> dict[str, Terms]:
    """Each candidate's terms over the same parts, a row for each id. Samples that it has not run are zero."""
    parameters = {"candidates": list(candidates), "split": split, "metric": metric}
    found = analysis.connection.execute(named_query("terms"), parameters).fetchnumpy()
    position = {sample_id: index for index, sample_id in enumerate(sample_ids)}
    rows = np.array([position[sample_id] for sample_id in found["sample_id"]], dtype=int)
    columns = np.asarray(found["part"], dtype=int)
    weights = np.zeros(columns.max(initial=0) + 1)
    weights[columns] = found["weight"]
    terms = {}
    for candidate in candidates:
        own = np.asarray(found["candidate"] == candidate)
        arrays = np.zeros((2, len(sample_ids), len(weights)))
        arrays[:, rows[own], columns[own]] = found["numerator"][own], found["denominator"][own]
        terms[candidate] = Terms(arrays[0], arrays[1], weights)
    return terms
