-- A candidate that `drop` took out of the running. That holds for the files it had then, and not while they are live.
with latest as (
    from stored('drops')
    qualify row_number() over (partition by candidate, version order by "at" desc, is_undone) = 1
)
select
    candidate,
    version,
    "at",  -- when it was dropped
    reason  -- why, if that was given
from latest
semi join (select candidate, version from versions where is_current) using (candidate, version)
anti join (select version from releases where is_live) using (version)
where not is_undone
