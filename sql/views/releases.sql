-- One change of the live release: a promotion or a rollback.
select
    serial,  -- order of the changes
    "at",
    action,  -- `promote` or `rollback`
    candidate,  -- the candidate that it made live
    previous,  -- the candidate that was live before
    serial = max(serial) over () as is_live,  -- whether this is the change in force
    forced,  -- whether `--force` was given
    verdict,  -- the sealed verdict against the release before, if there was a current one
    metric,
    score,  -- on the search split, when it was promoted
    release_id,  -- digest of the source, data and settings that were frozen
    version,
    "commit"  -- its commit on the branch `@live` of `store/history.git`
-- A row that was rebuilt from the history may be stored a second time by the next switch.
from (select distinct on (serial) * from stored('releases'))
order by serial
