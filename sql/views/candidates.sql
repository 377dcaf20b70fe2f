-- A candidate, rejected ones too.
with behaviors as (
    select candidate as earlier, behavior as parent_behavior from statuses
    union all
    select candidate, bit_xor(hash(hash(sample_id, repeat, behavior))) from earlier_trials group by candidate
)
select
    versions.candidate,  -- the candidate's name
    versions.parent,
    hypothesis,
    status,
    -- why it was rejected, dropped, eliminated or not scored again, or that it has no effect
    case
        when status = 'rejected' then rejection
        when status = 'dropped' then drop_reason
        when status = 'stale' then 'it is built on an earlier state of the app'
        when status = 'eliminated' then elimination
        when status = 'evaluated' and behavior = parent_behavior then
            'no effect: its requests and outputs match its parent''s'
        when status = 'pending' and not is_kept then
            'it was not among the leaders when the data, model or objective changed, so no search scores it again; '
            || '`eval ' || versions.candidate || '` does'
    end as reason,
    origin,
    iteration,
    predicate,
    serial,
    version,
    "commit",
    created_at,
    source,
    parent_version,
    parent_ref,
    parent_source
from versions
join statuses using (candidate, serial)
left join (select serial, parent_version, parent_ref, parent_source from parents) using (serial)
left join behaviors on earlier = parent_ref
left join (select candidate as judged, is_kept from rescoring) on judged = versions.candidate
left join (select candidate as dropped, reason as drop_reason from drops) on dropped = versions.candidate
order by serial
