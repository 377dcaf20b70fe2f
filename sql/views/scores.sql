-- A fully evaluated candidate on the search split, dropped ones too. `leaderboard` has those in the running.
with searched as (
    from metrics where split = 'search' and objective_may_use(family)
),
measured as (
    select
        candidate,
        any_value(value) filter (metric = objective_metric()) as score,
        any_value(low) filter (metric = objective_metric()) as low,
        any_value(high) filter (metric = objective_metric()) as high,
        any_value(value) filter (metric = 'tokens') as tokens,
        any_value(value) filter (metric = 'cost_usd') as cost_usd,
        any_value(value) filter (metric = 'calls') as calls,
        any_value(value) filter (metric = 'latency_p50_s') as latency_p50_s,
        any_value(value) filter (metric = 'latency_p95_s') as latency_p95_s,
        any_value(value) filter (metric = cost_metric()) as cost,
        -- A constraint on a metric that was not measured is not met.
        not bool_or(out_of_bounds(value, at_least, at_most))
            and list_has_all(list(metric), [stated.metric for stated in objective_constraints()]) as within_bounds
    from searched
    left join constraints_over(searched) using (metric)
    group by candidate
),
entrants as (
    select
        *,
        dropped is not null as is_dropped,
        max(score) filter ((origin = 'seed' and dropped is null) or version = released) over () as score_to_match
    from measured
    join (select candidate, bool_and(answered > 0) as works from trial_totals where split = 'search' group by candidate) using (candidate)
    join versions using (candidate)
    left join (select version as released from releases where is_live and minimizes()) on true
    left join (select candidate as dropped from drops) on dropped = candidate
    where is_current and rejection is null and not is_stale
)
select
    candidate,
    score,  -- the objective's metric
    low,
    high,
    (select count(*) from scored_ids where split = 'search') as n,  -- samples in the search split
    tokens,  -- tokens a sample
    cost_usd,  -- dollars a sample, when not cached
    calls,  -- model calls a sample
    latency_p50_s,
    latency_p95_s,
    cost,  -- what the frontier sets against the score: the metric of `[objective] minimize`, or else `cost_usd`
    -- with `minimize`: whether its score is within the margin of the best seed's and the live release's
    minimizes() and not out_of_bounds(score, score_to_match - objective_margin(), null) as no_worse,
    works and within_bounds as feasible,  -- whether it works and meets every constraint
    origin,
    parent,
    iteration,
    serial,
    works,  -- whether it answered some sample of each dataset, which one that cannot load or learn does not
    -- from 1: feasible candidates first. Those that are `no_worse` lead, cheapest first; the others go by score
    case when not is_dropped then row_number() over (
        order by is_dropped, feasible desc, no_worse desc, case when not no_worse then score end desc,
            cost, cost_usd, tokens, score desc, serial
    ) end as rank,
    is_dropped  -- whether `drop` took it out of the running, which leaves it no rank
from entrants
order by rank nulls last, serial
