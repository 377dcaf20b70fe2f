-- A step of the learning of one of $candidates, or of one of its trials on the search split.
-- The output of a phase or a log may quote a task's tests, and a judge's thinking its rubric.
select * replace (
    if(kind in ('phase', 'log'), null, output) as output,
    if(kind = 'judge', null, thinking) as thinking,
    if(thinking is null, detail, json_merge_patch(detail, '{"thinking": null}')::varchar) as detail
)
from steps
where candidate in $candidates::varchar[] and split in ('train', 'search')
