-- A candidate, newest first, with what was measured against its parent. Only full evaluations have a score.
with flipped as (
    select
        candidate,
        count(*) filter (change = 'fixed') as fixed,
        count(*) filter (change = 'broke') as broke,
        max(compared) as compared,
        min(sample_id, 2) filter (change = 'fixed') as fixed_ids,
        min(sample_id, 2) filter (change = 'broke') as broke_ids
    from flips
    group by candidate
),
faults as (
    select
        candidate,
        first(
            {'cause': cause, 'signature': signature, 'n': n, 'sample_id': sample_ids[1], 'repeat': repeats[1]}
            order by n desc, cause, signature
        ) as fault
    from failure_groups
    where cause in ('crash', 'timeout', 'out_of_memory', 'invalid_output')
    group by candidate
)
select
    candidates.candidate, candidates.parent, candidates.iteration, hypothesis, status, reason,
    own.score, own.tokens, own.cost_usd, own.feasible, own.works,
    own.score - earlier.score as gain,
    round(own.tokens - earlier.tokens) as extra_tokens,
    fixed, broke, compared, fixed_ids, broke_ids, fault,
    -- McNemar's test with the continuity correction, two-sided at 5%
    abs(fixed - broke) - 1 > 1.96 * sqrt(fixed + broke) as beyond_noise
from candidates
left join scores as own on own.candidate = candidates.candidate
left join (from scores union all by name from earlier_scores) as earlier on earlier.candidate = parent_ref
left join flipped on flipped.candidate = candidates.candidate
left join faults on faults.candidate = candidates.candidate
order by candidates.serial desc
