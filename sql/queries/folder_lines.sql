-- A line of a trajectory, for each row of the table `chunk` of steps. `endings` has their graded trials, with inputs.
-- `concat` skips nulls and `||` passes them on, so a field without a value is left out.
with graded as (
    select trial_id, concat(
        ',"trial":{"status":', to_json(status),
        ',"score":' || to_json(score),
        ',"target":' || to_json(target),
        ',"prediction":' || to_json(prediction),
        ',"error":' || to_json(error),
        ',"error_site":' || to_json(error_site),
        ',"feedback":' || to_json(feedback),
        ',"input":', to_json(input), '}'
    ) as trial, is_earlier
    from endings
),
-- A conversation is sent whole with each call, so showing each in full would grow with its square.
calls as (
    select trial_id, step, input, lag(input) over (partition by trial_id order by step) as earlier
    from (select trial_id, step, if(starts_with(input, '[{"role"'), input, null) as input from chunk where kind = 'model')
),
continued as (
    select trial_id, step, '[…' || input[length(earlier):] as added
    from calls
    where starts_with(input, earlier[:-2] || ',')
)
select candidate, sample_id, concat(
    '{"sample_id":', to_json(sample_id),
    if(is_earlier, ',"earlier_data":true', null),
    ',"step":', step,
    ',"kind":', to_json(kind),
    ',"repeat":' || nullif(repeat, 0),
    if(step = 0, trial, null),
    ',"input":' || to_json(coalesce(added, input)),
    ',"thinking":' || to_json(thinking),
    ',"output":' || case when kind in ('retrieve', 'parse_output') then embedded(output) else to_json(output) end,
    ',"detail":' || embedded(detail),
    ',"input_tokens":' || nullif(input_tokens, 0),
    ',"output_tokens":' || nullif(output_tokens, 0),
    '}' || chr(10)
) as line
from chunk
left join graded using (trial_id)
left join continued using (trial_id, step)
order by candidate, sample_id, dataset, repeat, step
