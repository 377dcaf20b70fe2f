-- A candidate with its standing: ranked ones first, then those without a full score.
select
    candidate,
    case when is_dropped then status when works = false then 'does not run' when feasible = false then 'breaks a constraint' else status end as status,
    score,
    low,
    high,
    tokens,
    cost_usd,
    latency_p50_s,
    latency_p95_s,
    no_worse,
    candidate in (select candidate from frontier) as on_frontier,
    candidates.iteration,
    reason
from candidates
left join scores using (candidate)
order by rank nulls last, candidates.serial
