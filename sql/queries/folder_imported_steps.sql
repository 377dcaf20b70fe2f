-- A step of one of the imported trajectories $ids, in order.
select import_id, step, nullif(part, '') as part, source, message, reasoning, tool_calls, observation
from imported_steps
where import_id in (select unnest($ids))
order by import_id, step
