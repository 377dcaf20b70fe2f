-- Where $candidate stands: its status, and its score beside its parent's once it has one.
with board as (
    select * from scores
),
unanswered as (
    select count(*) as faults, mode(error) as fault
    from trials
    where candidate = $candidate and split = 'search' and status <> 'ok'
)
select
    candidates.candidate,
    status,
    reason,
    candidates.parent,
    own.n,
    own.score,
    own.low,
    own.high,
    own.tokens,
    own.cost_usd,
    own.latency_p50_s,
    own.latency_p95_s,
    own.feasible,
    own.works,
    earlier.score as parent_score,
    faults,
    fault
from candidates
left join board as own on own.candidate = candidates.candidate
left join (from board union all by name from earlier_scores) as earlier on earlier.candidate = parent_ref
cross join unanswered
where candidates.candidate = $candidate
