-- What one trial adds to one part of a metric. Paired tests resample these.
with terms as (
    select
        candidate, dataset, split, sample_id, repeat, 'trial' as family,
        unnest(trial_terms(1, score, input_tokens + output_tokens, cost_usd, calls), recursive := true)
    from trials
    /* other families */
    union all
    select
        candidate, dataset, split, sample_id, repeat, 'scorer',
        unnest(term(metric, '', value, 1))
    from scorer_measures
    union all
    select
        candidate, dataset, split, sample_id, repeat, 'label',
        unnest(label_terms(label, is_target, hits, false_alarms, misses), recursive := true)
    from label_outcomes
    /* end */
)
select
    candidate,
    dataset,
    split,
    sample_id,
    repeat,
    metric,  -- such as `accuracy`, `macro_f1`, `recall:LABEL` or `tokens`
    part,  -- the label, in a macro average
    numerator,  -- added to the part's numerator
    denominator,  -- added to the part's denominator
    family  -- what it is computed from: `trial`, `scorer` or `label`. A filter on it skips the others' work
from terms
