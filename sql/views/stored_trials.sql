-- Any trial ever stored, under any source, data or model. Compare scores only in `trials`.
select
    * exclude (setup, is_comparable) replace (
        map_from_entries([entry for entry in map_entries(metrics) if entry.key <> '@latency_s']) as metrics
    ),
    metrics['@latency_s'] as latency_s,  -- what it would take alone: with no cache, queue, pacing or retry
    setup,  -- digest of the model, settings and train split that it ran under
    sample_id = 'learn' as is_learning,  -- the row stands for the whole pass over the train split
    is_comparable,  -- whether the present data and model made it, with whichever source
    -- whether the present source, data and model made it
    is_comparable and (candidate, version) in (select (candidate, version) from versions where is_current) as is_current
from (
    select *, list_contains(current_setups(), setup)
        and repeat < repeats()
        and (sample_id = 'learn' or sample_id in (select sample_id from scored_ids)) as is_comparable
    from stored('trials')
)
