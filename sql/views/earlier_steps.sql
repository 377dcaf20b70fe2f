-- A step of one of `earlier_trials`.
select stored_steps.* replace (earlier.candidate as candidate)
from stored_steps
join (select candidate, trial_id from earlier_trials) as earlier using (trial_id)
