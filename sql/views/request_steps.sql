-- One traced event in a served request.
select
    request_id,
    candidate,
    step,
    kind,
    input,  -- what went in, such as the prompt
    output,
    detail,
    duration_s,
    input_tokens,
    output_tokens,
    cost_usd,
    cached
from stored('request_steps')
