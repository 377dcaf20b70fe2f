-- A search sample with each candidate's result, the most disputed first: $size of them after $skip.
-- A result names its worst repeat. `tried` lists the candidates that have any trial.
-- $show is `all`, `disputed` (candidates score differently) or `unsolved` (none ever scored 1).
with cells as materialized (
    select sample_id, candidate, avg(score) as score, max(score) as best, bool_or(status <> 'ok') as fault,
        arg_min(repeat, (score, repeat)) as repeat
    from trials
    where split = 'search'
    group by sample_id, candidate
),
chosen as (
    select sample_id, round(var_pop(score), 9) as spread, round(avg(score), 9) as ease, count(*) over () as total
    from cells
    group by sample_id
    having case $show when 'disputed' then min(score) < max(score) when 'unsolved' then max(best) < 1 else true end
    order by spread desc, ease, sample_id
    limit $size offset $skip
),
results as (
    select sample_id, map(list(candidate), list({'score': score, 'fault': fault, 'repeat': repeat})) as results
    from cells
    semi join chosen using (sample_id)
    group by sample_id
)
select sample_id, gist(input) as input, shortened(target, 300) as target, results, total,
    (select list(distinct candidate) from cells) as tried
from chosen
join results using (sample_id)
join (from samples where split = 'search') using (sample_id)
order by spread desc, ease, sample_id
