-- One of $candidates that has a score on the search split. `NAME@VERSION` is a parent as it was.
with earlier_costs as (
    select candidate, value as cost_usd from earlier_metrics where family = 'trial' and metric = 'cost_usd'
)
select candidate, score, tokens, cost_usd, feasible
from (from leaderboard union all by name from earlier_scores join earlier_costs using (candidate))
where list_contains($candidates, candidate)
