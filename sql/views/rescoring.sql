-- A candidate that was once scored or eliminated, and whether a search scores it again under the present data, model and objective.
with earlier as (
    select candidate, version, place
    from standings
    where scope <> current_scope()
    qualify serial = max(serial) over ()
)
select
    candidate,  -- the candidate's name
    place,  -- among the leaders before the last change, if it was one
    released is not null as is_live,  -- whether it is the live release
    is_live or origin in ('seed', 'user') as is_baseline,  -- whether it is scored again after every change
    -- whether a search scores it again, because it is a baseline, was a leader, or lost trials made since the last change
    is_baseline or place is not null
        or (candidate, version) in (select (candidate, version) from standings where scope = current_scope()) as is_kept
from versions
semi join standings using (candidate, version)
left join earlier using (candidate, version)
left join (select version as released from releases where is_live) on released = version
where is_current
