-- One run of a command, a flow or a Python call that scores or proposes, newest first.
with latest as (
    select
        *,
        min("at") over (partition by run_id) as started_at,
        -- A run adds a row at least every 5 minutes.
        state = 'running' and epoch_us(now()) - epoch_us("at") > 900000000 as is_silent
    from stored('run_events')
    qualify row_number() over (partition by run_id order by "at" desc) = 1
),
paid as (
    select run_id, fsum(cost_usd) as cost_usd, sum(input_tokens + output_tokens)::bigint as tokens
    from charges
    group by run_id
)
select
    run_id,
    command,  -- such as `search`, `eval`, `test`, `nightly` or `regression`
    -- `running`, `finished`, `stopped` (interrupted, or at its budget), `failed`, or `unknown` after 15 silent minutes
    case when is_silent then 'unknown' else state end as state,
    stage,  -- where it is, or ended: `load`, `check`, `evaluate`, `analyze`, `propose`, `test`, `transfer` or `promote`
    candidate,  -- the candidate of that stage
    iteration,  -- the iteration of that stage
    turn,  -- which of this run's iterations that is, from 1
    turns,  -- how many iterations the run was to make
    -- why it stopped, failed, or finished early
    case
        when is_silent then 'Nothing was heard of it for 15 minutes. Its machine may be down or asleep, or this copy out of date.'
        else cause
    end as cause,
    started_at,  -- when it began
    case when state <> 'running' then "at" end as ended_at,  -- when it ended
    "at" as seen_at,  -- when it was last heard of
    coalesce(cost_usd, 0) as cost_usd,  -- dollars paid, as far as `charges` has them
    coalesce(tokens, 0) as tokens,  -- tokens of the calls that were not cached
    host,  -- the name of its machine
    pid  -- its process there
from latest
left join paid using (run_id)
order by started_at desc, run_id
