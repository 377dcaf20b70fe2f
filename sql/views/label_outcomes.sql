-- A label that was right for a trial, or predicted in it, or both.
with mentioned as (
    select
        candidate, dataset, split, sample_id, repeat, status, targets, predictions,
        unnest(case when targets = predictions then targets else list_distinct(targets || predictions) end) as label
    from trials
),
right_labels as (
    select distinct dataset, split, unnest(targets) as label, true as is_target from scored_samples where split <> 'train'
)
select
    candidate,
    dataset,
    split,
    sample_id,
    repeat,
    label,  -- the label
    is_target is not null as is_target,  -- whether it is right for any sample of the split
    (list_contains(targets, label) and list_contains(predictions, label))::int as hits,  -- right and predicted
    -- predicted but not right; or right but unanswered, so that crashing cannot raise precision
    (status <> 'ok' or not list_contains(targets, label))::int as false_alarms,
    (not list_contains(predictions, label))::int as misses  -- right but not predicted
from mentioned
left join right_labels using (dataset, split, label)
where has_labels()
