-- A line of a trajectory, for each row of the table `chunk`: a step with what `TrajectoryWriter` puts beside it.
-- A join or a sort here would double the time. `concat` skips nulls and `||` passes them on, so empty fields are left out.
select candidate, sample_id, concat(
    '{"sample_id":', to_json(sample_id),
    if(is_earlier_data, ',"earlier_data":true', null),
    ',"step":', step,
    ',"kind":', to_json(kind),
    ',"repeat":' || nullif(repeat, 0),
    case when status is not null then concat(
        ',"trial":{"status":', to_json(status),
        ',"score":' || to_json(score),
        ',"target":' || to_json(target),
        ',"prediction":' || to_json(prediction),
        ',"error":' || to_json(error),
        ',"error_site":' || to_json(error_site),
        ',"feedback":' || to_json(feedback),
        ',"input":', to_json(trial_input), '}'
    ) end,
    ',"input":' || to_json(
        -- A conversation is sent whole with each call, so showing each in full would grow with its square.
        case when last_chat is not null and starts_with(input, last_chat[:-2] || ',')
            then '[…' || input[length(last_chat):] else input end
    ),
    ',"thinking":' || to_json(thinking),
    ',"output":' || case when kind in ('retrieve', 'parse_output') then embedded(output) else to_json(output) end,
    ',"detail":' || embedded(detail),
    ',"input_tokens":' || nullif(input_tokens, 0),
    ',"output_tokens":' || nullif(output_tokens, 0),
    '}' || chr(10)
) as line
from chunk
