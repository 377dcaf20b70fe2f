-- A candidate that works, meets the constraints, and that none beats on both score and tokens. Of equals, the first.
select *
from leaderboard
where feasible
qualify score > coalesce(
    max(score) over (order by tokens, rank rows between unbounded preceding and 1 preceding),
    '-infinity'::double
)
order by rank
