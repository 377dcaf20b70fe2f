-- A candidate, with values that change whenever what a proposer may see of it does.
with stored as (
    select
        candidate, count(*) as trials, bit_xor(trial_id) as trial_ids,
        sum(input_tokens + output_tokens) as tokens, sum(output_tokens) as output_tokens
    from stored_trials
    where is_current and split in ('train', 'search')
    group by candidate
)
select
    candidate, serial, origin, parent, parent_ref, coalesce(trials, 0) as trials, trial_ids, eliminations.reason,
    coalesce(tokens, 0)::bigint as tokens, coalesce(output_tokens, 0)::bigint as output_tokens,
    epoch_us(drops."at") as dropped_at
from versions
left join (select serial, parent_ref from parents) using (serial)
left join stored using (candidate)
left join eliminations using (candidate)
left join drops using (candidate)
where is_current
order by serial
