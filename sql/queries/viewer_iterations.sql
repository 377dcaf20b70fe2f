-- An iteration with what was paid during it, newest first. One that has only a transcript is `unfinished`.
with paid as (
    select iteration, fsum(cost_usd) as cost_usd from charges group by iteration
),
begun as (
    select iteration, min("at") as first_step_at from stored('proposer_steps') where iteration > 0 group by iteration
)
select
    iteration,
    coalesce(status, 'unfinished') as status,
    error,
    coalesce(accepted, 0) as accepted,
    coalesce(rejected, 0) as rejected,
    proposer,
    coalesce(started_at, first_step_at) as started_at,
    duration_s,
    coalesce(cost_usd, 0) as cost_usd
from iterations
full join begun using (iteration)
left join paid using (iteration)
order by iteration desc
