-- A label with one candidate's precision, recall and F1, worst first.
-- $candidate = (best): the candidate
-- $split = search: the split
with measured as (
    select dataset, metric[instr(metric, ':') + 1:] as label, split_part(metric, ':', 1) as measure, value
    from dataset_metrics
    where candidate = $candidate and split = $split and family = 'label' and contains(metric, ':')
),
support as (
    select dataset, label, count(*) as n
    from (select dataset, unnest(targets) as label from scored_samples where split = $split)
    group by dataset, label
)
select
    dataset,
    label,
    n,
    any_value(value) filter (measure = 'precision') as "precision",
    any_value(value) filter (measure = 'recall') as recall,
    any_value(value) filter (measure = 'f1') as f1
from measured
join support using (dataset, label)
group by dataset, label, n
order by f1, n desc, dataset, label
