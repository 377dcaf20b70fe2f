-- One request that a live release worked on. It is part of no score, and no proposer sees it.
select
    request_id,  -- the id in the reply
    "at",
    release_id,
    candidate,
    input,
    output,  -- the harness's result, as JSON
    status,  -- as in `trials`; or `unanswered`, where the fault was not the harness's
    error,
    calls,
    input_tokens,
    output_tokens,
    cost_usd,  -- at list price; `charges` has what was paid
    duration_s
from stored('requests')
