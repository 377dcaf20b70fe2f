-- A stored step of one of $candidates on an open split, in the store's order. Its trial may be out of date.
-- The output of a phase or a log may quote a task's tests, and a judge's thinking its rubric.
select * replace (
    if(kind in ('phase', 'log'), null, output) as output,
    if(kind = 'judge', null, thinking) as thinking,
    if(thinking is null, detail, json_merge_patch(detail, '{"thinking": null}')::varchar) as detail
)
from stored_steps
where candidate in $candidates::varchar[] and split in ('train', 'search')
