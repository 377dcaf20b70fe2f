-- A sample that $candidate fixed, or broke, against its parent.
select
    change,
    sample_id,
    repeat,
    gist(input) as input,
    shortened(target, 300) as target,
    shortened(parent_prediction, 300) as parent_prediction,
    shortened(prediction, 300) as prediction
from flips
where candidate = $candidate
order by sample_id
