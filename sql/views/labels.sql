-- One label that was sent in, corrected or withdrawn. That counts in `samples` from the next search on.
select
    "at",
    input,
    targets,
    request_id,
    source,  -- how it came, such as `http`, `cli` or `python`
    -- the split that any sender of this input asked for
    max(wanted_split) over (partition by input_key) as wanted_split,
    input_key,  -- digest of the input without its case and extra spaces
    "at" = max("at") over (partition by input_key) as is_current,  -- whether no later row replaces it
    nullif(lag(targets) over (partition by input_key order by "at"), []) as previous_targets,  -- those that it replaces
    -- `given`, `corrected` or `withdrawn`. A withdrawal has no `targets`
    case when targets = [] then 'withdrawn' when targets <> previous_targets then 'corrected' else 'given' end as action
from stored('labels')
