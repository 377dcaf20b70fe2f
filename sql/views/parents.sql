-- A version that has a parent, with the parent's version that it was made from. Editing the parent's file changes neither.
with registered as materialized (
    select serial, candidate, version, source, parent, arg_max(version, serial) over (partition by candidate) as latest
    from stored('candidates')
)
select
    child.serial,
    child.candidate,
    earlier.candidate as parent,
    earlier.serial as parent_serial,  -- the parent's row of `versions`
    earlier.version as parent_version,  -- digest of the parent's files
    -- the parent's name; once its file is edited, `NAME@VERSION`, as in `earlier_trials`
    concat_ws('@', earlier.candidate, nullif(earlier.version, earlier.latest)) as parent_ref,
    -- the parent's harness.py at the time, if its files were edited since
    case when earlier.version <> earlier.latest then earlier.source end as parent_source
from registered as child
-- A stored parent is `NAME@VERSION`, or a bare name for the version that it meant when the child was registered.
join registered as earlier
    on earlier.candidate = split_part(child.parent, '@', 1) and split_part(child.parent, '@', 2) in ('', earlier.version)
qualify row_number() over (partition by child.serial order by earlier.serial < child.serial desc, earlier.serial desc) = 1
