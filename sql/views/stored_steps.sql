-- Any step ever stored, also of a trial that is out of date or was lost in a crash. `steps` has the current ones.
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
    -- what the model thought before its reply, where the provider shows that. It is never graded
    case when kind in ('model', 'judge') and contains(detail, '"thinking":') then detail ->> 'thinking' end as thinking,
    detail,  -- JSON with whatever else this kind of step knows
    duration_s,
    input_tokens,
    output_tokens,
    cost_usd,  -- at list price; `charges` has what was paid
    cached,  -- whether the call cache answered
    trial_id
from stored('steps')
