-- An iteration, with the best score so far and whether it added to the frontier.
with ranked as (
    select iteration, score, dense_rank() over (order by cost, cost_usd, tokens) as costs from leaderboard where feasible
),
advances as (
    select distinct iteration, true as advanced
    from ranked as later
    where not exists (
        from ranked as earlier
        where earlier.iteration < later.iteration and earlier.score >= later.score and earlier.costs <= later.costs
    )
)
select
    iteration,
    status,
    target,
    accepted,
    rejected,
    advanced is not null as advanced,
    best_score
from iterations
asof left join (select distinct iteration, max(score) over (order by iteration) as best_score from ranked) using (iteration)
left join advances using (iteration)
order by iteration
