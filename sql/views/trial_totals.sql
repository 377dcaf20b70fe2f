-- A candidate's trials on one split of one dataset, summed. `coverage` and the plain metrics come from these.
with summed as (
    select
        candidate, dataset, split,
        count(*) as trials,
        count(*) filter (status = 'ok' or score > 0) as answered,
        fsum(score) as total_score,
        sum(input_tokens + output_tokens)::bigint as total_tokens,
        fsum(cost_usd) as total_cost_usd,
        sum(calls)::bigint as total_calls,
        case when count(latency_s) = count(*) then quantile_cont(latency_s, [0.5, 0.95]) end as latencies,
        -- Hashed twice, since DuckDB joins the hashes of several values by xor, which would cancel out here.
        bit_xor(hash(hash(sample_id, repeat, behavior))) as behavior
    from trials
    where split <> 'train'
    group by candidate, dataset, split
),
needed as (
    select split, count(*) as n from scored_ids group by split
)
select
    candidate,
    dataset,
    split,
    trials,  -- trials stored
    answered,  -- those that gave an answer, right or wrong
    n,  -- samples in the split, over all datasets
    -- whether no trial of the split is missing, in any dataset
    sum(trials) over (partition by candidate, split) = n * repeats() as is_complete,
    total_score,  -- the sum of the trials' scores
    total_tokens,  -- the sum of their tokens
    total_cost_usd,  -- the sum of what they cost when not cached
    total_calls,  -- the sum of their model calls
    latencies[1] as latency_p50_s,  -- seconds for the median trial; null unless all were timed
    latencies[2] as latency_p95_s,  -- seconds for the trial at the 95th percentile
    behavior  -- digest of each trial's model requests and answer
from summed
join needed using (split)
