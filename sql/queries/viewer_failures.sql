-- A search trial of $candidate that failed, on one of $samples.
select sample_id, repeat, shortened(prediction, 300) as prediction, status, gist(input) as input, shortened(target, 300) as target
from (
    select sample_id, repeat, prediction, status
    from trials
    where candidate = $candidate and split = 'search' and score < 1 and sample_id in $samples::varchar[]
)
join (select sample_id, input, target from samples where split = 'search') using (sample_id)
