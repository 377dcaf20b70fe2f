-- A candidate with its full score, if it has one: ranked ones first, then the others in order of arrival.
select
    candidate,
    candidates.parent,
    parent_ref,
    parent_score,
    parent_tokens,
    candidates.iteration,
    candidates.origin,
    candidates.serial,
    hypothesis,
    status,
    reason,
    score,
    low,
    high,
    tokens,
    cost_usd,
    latency_p50_s,
    latency_p95_s,
    cost,
    no_worse,
    rank,
    feasible,
    works,
    status = 'pending' and (candidate, version) in (
        select (candidate, version) from standings where scope <> current_scope()
    ) as is_earlier,
    candidate in (select candidate from frontier) as on_frontier
from candidates
left join scores using (candidate)
left join (
    select candidate as parent_ref, score as parent_score, tokens as parent_tokens
    from (from scores union all by name from earlier_scores)
) using (parent_ref)
order by rank nulls last, candidates.serial
