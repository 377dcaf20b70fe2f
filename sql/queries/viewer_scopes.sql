-- An earlier scope in which candidates were judged, the latest first.
select scope, arg_max(candidate, serial) filter (place = 1) as leader
from standings
where scope <> current_scope()
group by scope
order by max(serial) desc
