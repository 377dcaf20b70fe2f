-- How a trial of one of $candidates ended: a current one on an open split, or one of $earlier, by id. Inputs are left out.
select
    trial_id, candidate, dataset, sample_id, repeat, split = 'search' as is_graded,
    null::varchar as input, status, score, target, prediction, error, error_site, feedback
from stored_trials
where candidate in $candidates::varchar[]
    and split in ('train', 'search')
    and (is_current or trial_id in (select unnest($earlier::bigint[])))
