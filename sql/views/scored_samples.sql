-- A sample that scores are computed on: all but those set aside.
select *
from samples
where sample_id not in (
    select sample_id
    from stored('unscored_steps')
    where kind = 'set_aside' and split <> 'train' and list_contains(current_setups(), setup)
)
