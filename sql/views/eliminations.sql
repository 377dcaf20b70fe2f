-- A candidate that racing eliminated, under the present source, data, model and objective.
select
    candidate,
    min(reason) as reason  -- the evidence
from stored('eliminations')
semi join (select candidate, version from versions where is_current) using (candidate, version)
where scope = current_scope()
group by candidate
