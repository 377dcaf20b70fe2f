-- A constraint of the objective, as bounds. `max_drop` is measured from the seed with the best score.
with seeds as (
    select serial, map(list(metric), list(value)) as measured
    from metrics
    join versions using (candidate)
    anti join drops using (candidate)
    where is_current and origin = 'seed' and split = 'search' and objective_may_use(family)
        -- A constant for the planner, which skips reading `metrics` where no constraint has a `max_drop`.
        and list_count([stated.max_drop for stated in objective_constraints()]) > 0
    group by serial
),
baseline as (
    -- Not by `leaderboard.rank`, which depends on these constraints.
    select measured from seeds order by measured[objective_metric()] desc, measured['cost_usd'], measured['tokens'], serial limit 1
)
select
    metric,
    greatest(stated.min, (from baseline)[metric] - max_drop) as at_least,  -- the lowest value allowed
    stated.max as at_most  -- the highest value allowed
from (select unnest(objective_constraints(), recursive := true)) as stated
