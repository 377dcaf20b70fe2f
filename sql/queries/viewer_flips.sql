-- One of the first $shown samples that $candidate fixed, or broke, against its parent.
select
    change,
    count(*) over (partition by change) as n,
    sample_id,
    repeat,
    left(input, 300) as input,
    left(target, 300) as target,
    left(parent_prediction, 300) as parent_prediction,
    left(prediction, 300) as prediction
from flips
where candidate = $candidate
qualify row_number() over (partition by change order by sample_id) <= $shown
order by change desc, sample_id
