-- Evidence that a proposer named in a tool call that worked. What an outside command reads is not seen.
with named as (
    select iteration, step, "at", tool, unnest(paths) as path from proposer_actions where not is_error
)
select
    iteration,  -- the proposer's turn
    step,  -- position in the transcript, from 0
    "at",
    tool,
    path,  -- within the proposer's view
    nullif(regexp_extract(path, '^candidates/([^/]+)', 1), '') as candidate,  -- the candidate that it is about
    -- the sample, for a trajectory that has a file of its own
    nullif(regexp_extract(path, '/trajectory/(?:all|earlier_data|(.+))\.jsonl$', 1), '') as sample_id
from named
where not regexp_matches(path, '^proposals(/|$)')
