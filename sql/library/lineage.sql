-- A candidate or one of its ancestors, oldest first, with what each change was for and what it scored.
-- $candidate = (best): the candidate
with recursive line as (
    select serial, candidate as ref, [serial] as seen from versions where is_current and candidate = $candidate
    union all
    select parent_serial, parent_ref, list_append(seen, parent_serial)
    from line
    join parents using (serial)
    where not list_contains(seen, parent_serial)
),
scores as (
    select candidate as ref, score, tokens from (from leaderboard union all by name from earlier_scores)
)
select candidate, iteration, score, score - lag(score) over (order by len(seen) desc) as gain, tokens, hypothesis
from line
join versions using (serial)
left join scores using (ref)
order by len(seen) desc
