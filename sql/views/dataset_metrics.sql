-- One metric of a candidate on one dataset, for splits that it has been scored on in full.
with basic_totals as (
    select
        candidate, dataset, split,
        list_concat(
            trial_terms(trials, total_score, total_tokens, total_cost_usd, total_calls),
            case when latency_p50_s is not null then [
                term('latency_p50_s', '', trials * latency_p50_s, trials),
                term('latency_p95_s', '', trials * latency_p95_s, trials)
            ] end
        ) as terms
    from trial_totals
    where is_complete
),
/* other families */
scorer_totals as (
    select candidate, dataset, split, [term(metric, '', fsum(value), count(*))] as terms
    from scorer_measures
    group by candidate, dataset, split, metric
),
label_totals as (
    select
        candidate, dataset, split,
        label_terms(label, is_target, sum(hits), sum(false_alarms), sum(misses)) as terms
    from label_outcomes
    group by candidate, dataset, split, label, is_target
),
/* end */
parts as (
    select candidate, dataset, split, family, metric, sum(numerator) as numerator, sum(denominator) as denominator
    from (
        select candidate, dataset, split, family, unnest(terms, recursive := true)
        from (
            select *, 'trial' as family from basic_totals
            /* other families */
            union all
            from (select *, 'scorer' as family from scorer_totals union all select *, 'label' from label_totals)
            join (select candidate, dataset, split from trial_totals where is_complete) using (candidate, dataset, split)
            /* end */
        )
    )
    group by candidate, dataset, split, family, metric, part
)
select
    candidate,
    dataset,
    split,
    metric,
    -- the metric; a ratio with nothing to divide by counts as 0
    round(avg(case when denominator > 0 then numerator / denominator else 0 end), 12) as value,
    -- the samples that a plain proportion would need to be as precise
    count(*) ** 2 / sum(1 / greatest(denominator / repeats(), 1)) as effective_n,
    family  -- what it is computed from: `trial`, `scorer` or `label`. A filter on it skips the others' work
from parts
group by candidate, dataset, split, family, metric
