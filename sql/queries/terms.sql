-- What one sample adds to one part of $metric, for each of $candidates on $split. Repeats are summed.
with summed as (
    select candidate, sample_id, dataset, part, sum(numerator) as numerator, sum(denominator) as denominator
    from metric_terms
    where candidate in $candidates::varchar[] and split = $split and metric = $metric
        and may_use(family, [$metric])
    group by candidate, sample_id, dataset, part
),
parts as (
    select
        dataset,
        part,
        row_number() over (order by dataset, part) - 1 as position,
        1 / count(*) over (partition by dataset) / count(distinct dataset) over () as weight
    from (select distinct dataset, part from summed)
)
select candidate, sample_id, position as part, weight, numerator, denominator
from summed
join parts using (dataset, part)
order by candidate, sample_id, position
