-- The leader, if it outscores $live (or else the best seed) and has been neither judged nor released before.
with board as (
    select * from leaderboard where feasible
),
leader as (
    select candidate, score from board order by rank limit 1
),
seen as (
    select candidate, "at" from verdicts
    union all
    select candidate, "at" from releases
)
select candidate
from leader
join candidates using (candidate)
where not exists (from seen where seen.candidate = leader.candidate and seen."at" >= candidates.created_at)
    and not exists (
        from board
        where board.score >= leader.score and if($live::varchar is null, board.origin = 'seed', board.candidate = $live)
    )
