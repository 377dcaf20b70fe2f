-- A candidate that a search is to evaluate: the live release, the earlier leaders best first, then the oldest.
select candidate, origin
from statuses
join versions using (candidate, serial)
left join rescoring using (candidate)
where status = 'pending' and is_kept is not false
order by is_live is true desc, place nulls last, serial
