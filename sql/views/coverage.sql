-- How much of a split a candidate has been scored on, over all datasets.
select
    candidate,
    split,
    sum(trials)::bigint as trials,  -- trials stored
    n,  -- samples in the split
    is_complete,  -- whether no trial is missing
    bit_xor(behavior) as behavior  -- digest of each trial's model requests and answer
from trial_totals
group by candidate, split, n, is_complete
