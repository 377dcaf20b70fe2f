-- What one trial of one of $candidates on $split adds to $metric, which is one of `cost_metrics()`.
select
    candidate,
    dataset,
    sample_id,
    repeat,
    coalesce(case $metric
        when 'cost_usd' then cost_usd
        when 'tokens' then input_tokens + output_tokens
        when 'calls' then calls
        else latency_s
    end, 'nan'::double) as value
from trials
where candidate in $candidates::varchar[] and split = $split
