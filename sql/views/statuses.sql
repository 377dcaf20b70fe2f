-- How far a candidate has got. Quicker than `candidates`, which also gives each reason.
select
    versions.candidate,
    serial,
    -- `evaluated`, `eliminated`, `rejected`, `stale` or `pending`
    case
        when rejection is not null then 'rejected'
        when is_stale then 'stale'
        when coverage.is_complete then 'evaluated'
        when eliminations.reason is not null then 'eliminated'
        else 'pending'
    end as status,
    eliminations.reason as elimination,  -- why racing dropped it
    case when coverage.is_complete then behavior end as behavior  -- digest of its requests and answers, once evaluated
from versions
left join coverage on coverage.candidate = versions.candidate and coverage.split = 'search'
left join eliminations on eliminations.candidate = versions.candidate
where is_current
