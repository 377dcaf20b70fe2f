-- A cause of $candidate's failures on the search split, the most common first, with the first trial that has it.
select
    cause,
    count(*) as n,
    count(*) / (repeats() * (select count(*) from scored_samples where split = 'search')) as share,
    arg_min(
        {'sample_id': sample_id, 'repeat': repeat, 'input': gist(input), 'target': shortened(target, 100), 'said': shortened(coalesce(error, prediction), 100)},
        (sample_id, repeat)
    ) as example
from failures
where candidate = $candidate and split = 'search'
group by cause
order by n desc, cause
