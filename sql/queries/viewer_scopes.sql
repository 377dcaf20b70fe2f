-- An earlier scope in which candidates were judged, the latest first, with the last iteration that added to it.
select scope, arg_max(candidate, serial) filter (place = 1) as leader, max(iteration) as iteration
from standings
join (select candidate, version, min(iteration) as iteration from versions group by candidate, version) using (candidate, version)
where scope <> current_scope()
group by scope
order by max(serial) desc
