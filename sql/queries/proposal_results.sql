-- One of $candidates, oldest first, with what was measured against its parent.
with flipped as (
    select candidate, count(*) filter (change = 'fixed') as fixed, count(*) filter (change = 'broke') as broke
    from flips
    where candidate in $candidates
    group by candidate
)
select
    candidates.candidate, candidates.parent, candidates.iteration, hypothesis, status, reason,
    own.score, own.cost, own.feasible, own.works, own.score - earlier.score as gain, fixed, broke,
    -- McNemar's test with the continuity correction, two-sided at 5%
    abs(fixed - broke) - 1 > 1.96 * sqrt(fixed + broke) as beyond_noise
from candidates
left join scores as own on own.candidate = candidates.candidate
left join (from scores union all by name from earlier_scores) as earlier on earlier.candidate = parent_ref
left join flipped on flipped.candidate = candidates.candidate
where candidates.candidate in $candidates
order by candidates.serial
