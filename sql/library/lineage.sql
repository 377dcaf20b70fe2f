-- A candidate or one of its ancestors, oldest first, with what each change was for and its gain over its parent.
-- $candidate = (best): the candidate
with recursive edges as materialized (  -- Or the view would be computed again for each generation.
    from ancestry
),
line as (
    select serial, candidate as ref from versions where is_current and candidate = $candidate
    union
    select parent_serial, parent_ref from line join edges using (serial)
),
known as (
    select candidate as ref, score, tokens from (from scores union all by name from earlier_scores)
)
select
    versions.candidate, versions.iteration, own.score, own.score - earlier.score as gain, own.tokens, hypothesis
from line
join versions using (serial)
left join parents using (serial)
left join known as own on own.ref = line.ref
left join known as earlier on earlier.ref = parents.parent_ref and parents.parent_serial <> serial
order by line.ref = $candidate, serial
