-- A search sample on which most candidates agree on one answer that is not the target. It may be mislabelled.
-- $share = 0.8: the least share of the candidates that answered it
with answers as (
    select sample_id, prediction, count(*) as agreeing, max(score) as score
    from trials
    where split = 'search' and status = 'ok' and repeat = 0
    group by sample_id, prediction
),
shares as (
    select *, agreeing / sum(agreeing) over (partition by sample_id) as share from answers
)
select sample_id, input, target, prediction, agreeing, share
from shares
join (from samples where split = 'search') using (sample_id)
where score < 1 and agreeing > 1 and share >= $share::double
order by share desc, agreeing desc, sample_id, prediction
