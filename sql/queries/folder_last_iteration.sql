-- The latest iteration that left a candidate or notes, or 0.
select coalesce(max(iteration), 0) as iteration
from (
    select iteration from versions
    union all
    select iteration from proposer_steps where kind = 'notes'
)
