-- One of $candidates, with its latest trials under $setups: those of present search samples whose steps are still kept.
with latest as (
    select candidate, arg_max(trial_id, (started_at, trial_id)) as trial_id
    from stored('trials')
    semi join (from versions where is_current) using (candidate, version)
    semi join (from scored_ids where split = 'search') using (sample_id)
    where split = 'search' and candidate in $candidates::varchar[] and setup in $setups::varchar[] and repeat < repeats()
    group by candidate, sample_id, repeat
)
select candidate, list(trial_id order by trial_id) as trial_ids
from latest
semi join (select trial_id from stored('steps') where step = 0 and candidate in $candidates::varchar[]) using (trial_id)
group by candidate
order by candidate
