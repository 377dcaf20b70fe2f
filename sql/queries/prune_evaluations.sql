-- A version's trials under one setup, and whether their traces have expired: other trials took their place before
-- $since, in epoch seconds, and no result, release or lineage reads them. $releases has `VERSION SETUP` for each release.
with evaluations as materialized (
    select candidate, version, dataset, setup, min(started_at) as began, max(started_at) as ended
    from stored('trials')
    group by all
),
transferred as (
    select unnest(setups) as setup from stored('transfers')
),
setups as (
    select dataset, setup, max(ended) as ended from evaluations group by all
),
-- By the first trial under other data or another model, not by the edit: a workspace that lies idle loses nothing.
replaced_setups as (
    select setups.dataset, setups.setup, min(later.began) as setup_replaced
    from setups
    join (from evaluations anti join transferred using (setup)) as later
        on later.dataset = setups.dataset and later.began > setups.ended
    where not list_contains(current_setups(), setups.setup)
        and setups.setup not in (select unnest(setups) from transfers)
    group by all
),
edits as (
    select candidate, version, lead(created_at) over (partition by candidate order by serial) as edited
    from versions
),
replaced_versions as (
    select candidate, version, max(edited) as version_replaced
    from edits
    anti join (select parent as candidate, parent_version as version from parents) using (candidate, version)
    group by all
    having count(edited) = count(*)
),
-- What these were last given is what the next search is likeliest to ask again.
waiting as (
    select candidate, dataset, arg_max((version, setup), ended) as last_scored
    from evaluations
    where candidate in $pending::varchar[] and setup not in (from transferred) and not list_contains(current_setups(), setup)
    group by all
    union all
    select candidate, dataset, arg_max((version, setup), ended)
    from evaluations
    anti join (select candidate, version from versions where is_current) using (candidate, version)
    where candidate in $pending::varchar[]
    group by all
)
select
    candidate,
    version,
    setup,
    coalesce(epoch(least(setup_replaced, version_replaced)) <= $since, false)
        and not list_contains($releases::varchar[], version || ' ' || setup)
        and (candidate, (version, setup)) not in (select (candidate, last_scored) from waiting) as is_expired
from evaluations
left join replaced_setups using (dataset, setup)
left join replaced_versions using (candidate, version)
