-- A fully evaluated candidate, on the search split. The search selects on these scores, so they are biased upward.
with measured as (
    select
        candidate,
        any_value(value) filter (metric = objective_metric()) as score,
        any_value(low) filter (metric = objective_metric()) as low,
        any_value(high) filter (metric = objective_metric()) as high,
        any_value(value) filter (metric = 'tokens') as tokens,
        any_value(value) filter (metric = 'cost_usd') as cost_usd,
        any_value(value) filter (metric = 'calls') as calls,
        -- A constraint on a metric that was not measured is not met.
        not bool_or(out_of_bounds(value, at_least, at_most))
            and list_has_all(list(metric), [stated.metric for stated in objective_constraints()]) as within_bounds
    from metrics
    left join constraints using (metric)
    where split = 'search' and objective_may_use(family)
    group by candidate
)
select
    candidate,
    score,  -- the objective's metric
    low,
    high,
    (select count(*) from scored_samples where split = 'search') as n,  -- samples in the search split
    tokens,  -- tokens a sample
    cost_usd,  -- dollars a sample, when not cached
    calls,  -- model calls a sample
    works and within_bounds as feasible,  -- whether it works and meets every constraint
    origin,
    parent,
    iteration,
    serial,
    works,  -- whether it answered some sample of each dataset, which one that cannot load or learn does not
    -- from 1: feasible candidates first, then by higher score, fewer tokens and earlier registration
    row_number() over (order by feasible desc, score desc, tokens, serial) as rank
from measured
join (select candidate, bool_and(answered > 0) as works from trial_totals where split = 'search' group by candidate) using (candidate)
join versions using (candidate)
where is_current and rejection is null and not is_stale
order by rank
