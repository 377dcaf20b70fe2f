-- A row of `compared`, which is the query `diff_samples`, with this $change: $size of them after $skip.
select
    sample_id, repeat, gist(input) as input, shortened(target, 300) as target, shortened(prediction, 300) as prediction,
    shortened(other_prediction, 300) as other_prediction, count(*) over () as total
from compared
where change = $change
order by sample_id
limit $size offset $skip
