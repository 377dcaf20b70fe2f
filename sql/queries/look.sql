-- A candidate on one sealed split in the look $look_id. The incumbent has no verdict.
with entrants as (
    select unnest(candidates) as candidate, generate_subscripts(candidates, 1) as place
    from looks
    where look_id = $look_id
),
judged as (
    select * from verdicts where look_id = $look_id
)
select
    split,
    candidate,
    coverage.n,
    value as score,
    metrics.low,
    metrics.high,
    gain,
    alpha,
    judged.low as gain_low,
    judged.high as gain_high,
    verdict,
    samples_needed,
    veto,
    margin, cost_metric, cost, incumbent_cost, cost_low, cost_high
from entrants
join (from metrics where objective_may_use(family)) as metrics using (candidate)
join coverage using (candidate, split)
left join judged using (candidate, split)
where metrics.metric = objective_metric() and split <> 'search'
order by split <> 'test', split, place
