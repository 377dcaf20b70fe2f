-- A fully evaluated candidate in the running, on the search split. The search selects on these scores, so they are biased upward.
select * exclude (is_dropped)
from scores
where not is_dropped
order by rank
