-- A step of the trial $trial_id, in order. Its candidate and sample let row groups be skipped.
-- The trial is known to be current, which `steps` would take most of the time to check.
select
    step, kind, input, thinking, output,
    if(thinking is null, detail, json_merge_patch(detail, '{"thinking": null}')::varchar) as detail,
    duration_s, input_tokens, output_tokens, cost_usd, cached
from stored_steps
where candidate = $candidate and sample_id = $sample_id and trial_id = $trial_id
order by step
