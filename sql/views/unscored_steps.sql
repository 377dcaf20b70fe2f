-- A step of an attempt that got no score, because of a fault that was not the candidate's.
select
    candidate,
    dataset,
    split,
    sample_id,
    repeat,
    step,
    kind,
    input,  -- what went in, such as the prompt
    output,
    detail,
    duration_s,
    trial_id
from stored('unscored_steps')
-- A draft that was only tried has no version.
where (
        (candidate, version) in (select (candidate, version) from versions where is_current)
        or candidate not in (select candidate from versions)
    )
    and sample_id in (select sample_id from samples)
    and list_contains(current_setups(), setup)
