-- A search sample, and whether each of $names has every repeat of it.
select sample_id, coalesce(trials, 0) = len($names) * repeats() as is_shared
from scored_samples
left join (
    select sample_id, count(*) as trials from trials where list_contains($names, candidate) group by sample_id
) using (sample_id)
where split = 'search'
order by sample_id
