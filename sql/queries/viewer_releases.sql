-- A change of the live release, newest first, with its last regression check.
select
    releases.*,
    (candidate, version) not in (select (candidate, version) from versions where is_current) as is_edited,
    last_check
from releases
left join (
    select release_id, arg_max({'at': "at", 'score': score, 'gain': gain, 'dropped': dropped}, "at") as last_check
    from release_checks
    group by release_id
) using (release_id)
order by serial desc
