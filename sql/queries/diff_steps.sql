-- A step of two candidates' trials of one search sample.
select candidate, step, kind, input, output, detail
from (from steps union all by name from earlier_steps)
where candidate in ($candidate, $other) and split = 'search' and sample_id = $sample_id and repeat = $repeat
order by candidate, step
