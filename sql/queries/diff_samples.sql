-- A search sample that two candidates both have, with the repeat on which they differ most. Shortest input first.
with paired as (
    select
        sample_id, repeat, own.input, own.target, own.prediction, other.prediction as other_prediction,
        own.score - other.score as gain,
        own.input_tokens + own.output_tokens as tokens,
        other.input_tokens + other.output_tokens as other_tokens,
        own.behavior = other.behavior as same_behavior
    from (from trials where candidate = $candidate and split = 'search') as own
    join (from (from trials union all by name from earlier_trials) where candidate = $other and split = 'search') as other using (sample_id, repeat)
)
select
    sample_id, repeat, input, target, prediction, other_prediction,
    case when sum(gain) over attempts > 1e-9 then 'fixed' when sum(gain) over attempts < -1e-9 then 'broke' end as change,
    avg(tokens) over attempts as tokens,
    avg(other_tokens) over attempts as other_tokens,
    bool_and(same_behavior) over attempts as same_behavior
from paired
window attempts as (partition by sample_id)
qualify row_number() over (partition by sample_id order by abs(gain) desc, paired.same_behavior, repeat) = 1
order by length(input), sample_id
