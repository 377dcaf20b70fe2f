-- A constraint that $candidate breaks on the test split. `max_drop` is measured from $incumbent there.
with tested as (
    select
        metric,
        any_value(value) filter (candidate = $candidate) as value,
        any_value(value) filter (candidate = $incumbent) as baseline
    from metrics
    where split = 'test' and objective_may_use(family)
    group by metric
)
select metric, value
from (select unnest(objective_constraints(), recursive := true)) as stated
join tested using (metric)
where out_of_bounds(value, greatest(stated.min, baseline - max_drop), stated.max)
order by metric
