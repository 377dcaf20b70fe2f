-- A search sample on which a candidate scores differently from its parent.
with changed as (
    select
        candidate, parent, sample_id,
        sum(score - parent_score) as gain,
        arg_min({'repeat': repeat, 'own': prediction, 'other': parent_prediction}, repeat)
            filter (score > parent_score) as won,
        arg_min({'repeat': repeat, 'own': prediction, 'other': parent_prediction}, repeat)
            filter (score < parent_score) as lost,
        count(*) over (partition by candidate) as compared
    from pairs
    group by candidate, parent, sample_id
)
select
    candidate,
    parent,
    sample_id,
    case when gain > 0 then 'fixed' else 'broke' end as change,  -- `fixed` or `broke`
    input,
    target,
    case when gain > 0 then won.other else lost.other end as parent_prediction,
    case when gain > 0 then won.own else lost.own end as prediction,
    -- the first attempt that shows the change, which gave both answers
    case when gain > 0 then won.repeat else lost.repeat end as repeat,
    compared  -- samples that both ran: fewer than the split has if either was dropped early or is unfinished
from changed
join (from samples where split = 'search') using (sample_id)
where abs(gain) > 1e-9
order by candidate, change, sample_id
