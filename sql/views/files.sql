-- A file of a candidate's version. `show NAME --file PATH` prints its content.
with listed as materialized (
    from stored('trees')
),
bases as (
    select distinct version, base from listed
),
contents as (
    select version, path, sha256, size, executable from listed where sha256 is not null
    union all
    -- A tree has the files of its base, but for those that it lists itself.
    select bases.version, inherited.path, inherited.sha256, inherited.size, inherited.executable
    from bases
    join listed as inherited on inherited.version = bases.base
    anti join listed as own on own.version = bases.version and own.path = inherited.path
    union all
    -- A lone harness.py is not listed.
    select distinct version, 'harness.py', sha256(source), strlen(source), false
    from versions anti join bases using (version)
)
select
    versions.serial,
    versions.candidate,
    versions.version,
    is_current,
    own.path,  -- relative to the candidate's folder
    own.sha256,  -- digest of the content
    own.size,  -- in bytes
    own.executable,  -- whether it may be run as a program
    -- `added`, `edited` or `same`, against the parent's version that it was made from; null with no parent
    case
        when parent_version is null then null
        when earlier.path is null then 'added'
        when (earlier.sha256, earlier.executable) = (own.sha256, own.executable) then 'same'
        else 'edited'
    end as change
from versions
join contents as own using (version)
left join (select serial, parent_version from parents) using (serial)
left join contents as earlier on earlier.version = parent_version and earlier.path = own.path
order by versions.serial, own.path
