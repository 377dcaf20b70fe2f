-- One traced event in a trial. Learning is traced under split `train` and sample `learn`.
select *
from stored_steps
-- With the candidate in the join, a filter on it also spares reading the others' trials.
semi join (select candidate, trial_id from stored_trials where is_current) using (candidate, trial_id)
