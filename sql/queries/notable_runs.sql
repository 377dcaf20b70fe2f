-- A run to tell an operator of: one that is running, the newest, or the last search or regression check if it did not finish.
from runs
qualify state = 'running'
    or row_number() over (order by started_at desc) = 1
    or (
        command in ('search', 'nightly', 'regression')
        and state <> 'finished'
        and row_number() over (partition by command = 'regression', command in ('search', 'nightly') order by started_at desc) = 1
    )
order by state = 'running' desc, started_at desc
