-- A sample of the splits that a proposer may see.
select dataset, split, sample_id, input, target, targets
from scored_samples
where list_contains($splits, split)
