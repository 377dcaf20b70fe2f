-- A verdict of the sealed test, newest look first. A look that gave none has one row, with its first finalist or its incumbent.
with given as (
    select
        look_id, look, "at", split, candidate, incumbent, metric, n, score, incumbent_score, gain, low, high, verdict,
        samples_needed, veto, is_current, margin, cost_metric, cost, incumbent_cost, cost_low, cost_high, scope,
        scope = sealed_scope() as is_in_scope
    from verdicts
    join (select distinct look_id, scope from stored('verdicts')) using (look_id)
),
others as (
    select
        look_id, look, "at", 'test' as split, coalesce(candidates[2], candidates[1]) as candidate, len(sample_ids) as n,
        case when len(candidates) > 1 then candidates[1] end as incumbent,
        case when len(candidates) > 1 then 'unfinished' else 'no challenger' end as verdict
    from stored('looks')
    anti join given using (look_id)
)
from (from given union all by name from others)
order by max("at") over (partition by look_id) desc, split <> 'test', split, score desc, candidate
