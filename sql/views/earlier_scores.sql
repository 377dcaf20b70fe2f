-- The score of a parent as it was before its file was edited. Its children's gains are measured from this.
select
    candidate,  -- `NAME@VERSION`
    any_value(value) filter (metric = objective_metric()) as score,  -- the objective's metric
    any_value(value) filter (metric = 'tokens') as tokens
from earlier_metrics
where objective_may_use(family)
group by candidate
