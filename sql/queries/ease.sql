-- A search sample, with its mean score over $candidates and its score by $best.
select
    sample_id,
    round(avg(score), 9) as ease,
    round(avg(score) filter (candidate = $best), 9) as best_score
from trials
where split = 'search' and candidate in $candidates::varchar[]
group by sample_id
order by sample_id
