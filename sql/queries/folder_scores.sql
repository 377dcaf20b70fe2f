-- A candidate's source, and the fields of its score.json. Only a fully evaluated one has a score.
with overall as (
    select candidate, to_json(map_from_entries(list((metric, value) order by metric)))::varchar as metrics
    from metrics
    where not contains(metric, ':')
    group by candidate
)
select
    candidate, candidates.version, status, reason, score, low, high, n, tokens, cost_usd, feasible,
    candidates.parent, hypothesis, candidates.origin, candidates.iteration, overall.metrics, source, parent_source
from candidates
left join scores using (candidate)
left join overall using (candidate)
order by candidates.serial
