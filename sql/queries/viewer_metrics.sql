-- A metric of $candidate or of $parent on the search split, without those of single labels.
select candidate, metric, value, low, high
from (from metrics union all from earlier_metrics)
where candidate in ($candidate, $parent) and split = 'search' and not contains(metric, ':')
order by metric, candidate
