-- A row of `scored_samples` without its text, small enough for a search to keep in memory.
select dataset, split, sample_id from scored_samples
