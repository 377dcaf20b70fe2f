-- How far a candidate has got. Quicker than `candidates`, which also gives each reason.
select
    versions.candidate,
    serial,
    -- `evaluated`, `eliminated`, `rejected`, `dropped`, `stale` or `pending`
    case
        when rejection is not null then 'rejected'
        when drops.candidate is not null then 'dropped'
        when is_stale then 'stale'
        when coverage.is_complete then 'evaluated'
        when eliminations.reason is not null then 'eliminated'
        else 'pending'
    end as status,
    eliminations.reason as elimination,  -- why racing eliminated it
    case when coverage.is_complete then behavior end as behavior  -- digest of its requests and answers, once evaluated
from versions
left join coverage on coverage.candidate = versions.candidate and coverage.split = 'search'
left join eliminations on eliminations.candidate = versions.candidate
left join drops on drops.candidate = versions.candidate
where is_current
