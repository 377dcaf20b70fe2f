-- One traced event in a served request.
select
    request_id,
    candidate,
    step,
    kind,
    input,  -- what went in, such as the prompt
    output,
    -- what the model thought before its reply, where the provider shows that. It is never graded
    case when kind in ('model', 'judge') and contains(detail, '"thinking":') then detail ->> 'thinking' end as thinking,
    detail,
    duration_s,
    input_tokens,
    output_tokens,
    cost_usd,
    cached
from stored('request_steps')
