-- One traced event in a trial. Learning is traced under split `train` and sample `learn`.
select
    candidate,
    dataset,
    split,
    sample_id,
    repeat,
    step,  -- position in the trial, from 0
    kind,  -- such as `retrieve`, `build_context`, `model`, `parse_output`, `state`, `stdout`, `stderr`, `traceback`
    input,  -- what went in, such as the prompt
    output,  -- what came out, such as the reply
    detail,  -- JSON with whatever else this kind of step knows
    duration_s,
    input_tokens,
    output_tokens,
    cost_usd,
    cached,  -- whether the call cache answered
    trial_id
from stored_steps
-- With the candidate in the join, a filter on it also spares reading the others' trials.
semi join (select candidate, trial_id from stored_trials where is_current) using (candidate, trial_id)
