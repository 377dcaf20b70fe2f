-- A candidate of the leaderboard: its list price a sample, and all that was paid to score it.
with paid as (
    select candidate, fsum(cost_usd) as paid_usd from charges where split = 'search' group by candidate
)
select candidate, cost_usd, coalesce(paid_usd, 0) as paid_usd
from leaderboard
left join paid using (candidate)
order by rank
