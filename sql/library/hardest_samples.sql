-- A search sample, lowest mean score first. Each candidate that tried it weighs the same.
-- $limit = 20: rows at most
with tried as (
    select sample_id, avg(score) as score
    from trials
    where split = 'search'
    group by sample_id, candidate
),
ranked as (
    select sample_id, round(avg(score), 9) as score, count(*) as candidates, count(*) filter (score = 1) as solved_by
    from tried
    group by sample_id
)
select sample_id, score, candidates, solved_by, input, target
from ranked
join (from samples where split = 'search') using (sample_id)
order by score, candidates desc, sample_id
limit $limit::integer
