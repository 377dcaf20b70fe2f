-- A sample that $candidate fixed, or broke, against its parent.
select
    change,
    sample_id,
    repeat,
    left(input, 300) as input,
    left(target, 300) as target,
    left(parent_prediction, 300) as parent_prediction,
    left(prediction, 300) as prediction
from flips
where candidate = $candidate
order by sample_id
