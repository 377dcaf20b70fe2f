-- A search sample that none of these candidates has got fully right, with its commonest answer.
with answers as (
    select sample_id, prediction, count(*) as n, max(score) as best
    from trials
    where split = 'search' and candidate in (select unnest($candidates::varchar[]))
    group by sample_id, prediction
),
unsolved as (
    select sample_id, sum(n)::bigint as attempts, first(prediction order by n desc, prediction) as prediction
    from answers
    group by sample_id
    having max(best) < 1
)
select dataset, sample_id, input, target, prediction, attempts
from unsolved
join (from samples where split = 'search') using (sample_id)
order by attempts desc, sample_id
