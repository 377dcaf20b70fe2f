-- A merge that failed after the latest iteration, and whose candidates are still in the running.
select merges.candidate, parent, other_parent, conflict
from merges
where conflict is not null and iteration = (select max(iteration) from iterations)
    and [parent_serial, other_serial] <@ (select list(serial) from versions anti join drops using (candidate) where is_current and not is_stale)
