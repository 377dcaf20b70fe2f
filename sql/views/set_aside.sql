-- A sample that kept failing for a reason outside the harness, while others were scored. It counts for no candidate.
-- A train row here was left out of learning by the candidates that it failed for.
select
    dataset,
    split,
    sample_id,
    candidate,  -- the candidate that it failed for
    output as reason,  -- the last error
    (detail ->> 'is_contested')::boolean as is_contested  -- whether another candidate had scored on it
from stored('unscored_steps')
where kind = 'set_aside' and list_contains(current_setups(), setup) and sample_id in (select sample_id from samples)
