-- One of $candidates that has a score on the search split, even a stale one. `NAME@VERSION` is a parent as it was.
select
    candidate,
    any_value(value) filter (metric = objective_metric()) as score,
    any_value(value) filter (metric = 'tokens') as tokens,
    any_value(value) filter (metric = 'cost_usd') as cost_usd,
    candidate in (select candidate from leaderboard where not feasible) as is_infeasible
from (from metrics union all by name from earlier_metrics)
where candidate in $candidates::varchar[] and split = 'search' and objective_may_use(family)
group by candidate
