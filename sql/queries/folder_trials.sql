-- A trial of one of $candidates, on the search split, without its input.
select * replace (null::varchar as input)
from trials
where candidate in $candidates::varchar[] and split = 'search'
order by candidate, sample_id, repeat
