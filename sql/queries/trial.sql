-- The first two trials of $candidate whose sample id starts with $sample; without one, its worst on search.
-- Unless $sealed, only a search trial can match, or the learning if it is named in full.
-- $candidate may be `NAME@VERSION`.
select
    trial_id, candidate, dataset, split, sample_id, repeat, input, target, prediction, score, status, error,
    feedback, calls, input_tokens, output_tokens, cost_usd, duration_s
from stored_trials
where candidate = split_part($candidate, '@', 1)
    and if(candidate = $candidate, is_current, is_comparable and version = split_part($candidate, '@', 2))
    and repeat = $repeat
    and ($sealed or split = 'search' or (is_learning and $sample = 'learn'))
    and coalesce(starts_with(sample_id, $sample), split = 'search')
order by sample_id = $sample desc, score, sample_id, dataset
limit 2
