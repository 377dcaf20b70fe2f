-- A sample's trajectory as JSON Lines, from the files that hold $candidates. A trial's first line also says how it ended.
with events as (
    -- A conversation is sent whole with each call, so showing each in full would grow with its square.
    select * replace (if(kind = 'model' and starts_with(input, earlier), '[…' || input[length(earlier):], input) as input)
    from (
        select *, lag(if(kind = 'model' and starts_with(input, '[{"role"'), input[:-2] || ',', null))
            over (partition by candidate, dataset, sample_id, repeat, kind order by step) as earlier
        from read_parquet($steps, hive_partitioning = false)
        where candidate in $candidates::varchar[]
    )
),
lines as (
    select
        candidate, sample_id, dataset, repeat, step,
        json_merge_patch('{}', json_object(
            'step', coalesce(step, 0),
            'kind', coalesce(kind, 'result'),
            'repeat', nullif(repeat, 0),
            'trial', case when status is not null and coalesce(step, 0) = 0 then json_object(
                'status', status, 'score', score, 'target', target, 'prediction', prediction,
                'error', error, 'error_site', error_site, 'feedback', feedback, 'input', trial.input
            ) end,
            'input', event.input,
            'thinking', thinking,
            'output', if(kind in ('retrieve', 'parse_output') and json_valid(output), output::json, to_json(output)),
            'detail', try_cast(detail as json),
            'input_tokens', nullif(event.input_tokens, 0),
            'output_tokens', nullif(event.output_tokens, 0)
        )) as line
    from events as event
    full join (from read_parquet($trials, hive_partitioning = false) where candidate in $candidates::varchar[]) as trial
        using (candidate, dataset, sample_id, repeat)
)
select candidate, sample_id, string_agg(line || chr(10), '' order by dataset, repeat, step) as text
from lines
group by candidate, sample_id
