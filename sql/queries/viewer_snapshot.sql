-- A search trial without its long texts. `samples` has its input and target.
select * replace (
    null::varchar as input, null::varchar as target, null::varchar as feedback, shortened(prediction, 300) as prediction
)
from catalog.trials
where split = 'search'
