-- One of $candidates that has a full score on the test split, with that score.
select candidate, value as score
from metrics
where candidate in $candidates::varchar[] and split = 'test' and metric = objective_metric() and objective_may_use(family)
