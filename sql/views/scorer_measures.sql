-- A further measure by the scorer, for one trial. A trial without it counts as 0, so that crashing cannot raise a mean.
with measures as (
    select distinct dataset, split, unnest(map_keys(metrics)) as metric from trials where cardinality(metrics) > 0
)
select
    candidate,
    dataset,
    split,
    sample_id,
    repeat,
    metric,
    coalesce(metrics[metric], 0) as value  -- from 0 to 1
from trials
join measures using (dataset, split)
