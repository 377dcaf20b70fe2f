-- One trial on the search split, beside the parent's trial of the same sample.
with children as (
    -- A lookup, since given a third table to join the planner may first pair every candidate with every other.
    select *, (select map(list(candidate), list(parent)) from versions where is_current)[candidate] as parent
    from trials
)
select
    child.candidate,
    earlier.candidate as parent,
    child.sample_id,
    child.repeat,
    child.input,
    child.target,
    child.prediction,
    earlier.prediction as parent_prediction,  -- the parent's answer
    child.score,
    earlier.score as parent_score,  -- the parent's score
    child.behavior = earlier.behavior as same_behavior  -- whether requests and answer match the parent's
from children as child
join trials as earlier
    on earlier.candidate = child.parent and earlier.sample_id = child.sample_id and earlier.repeat = child.repeat
where child.split = 'search' and earlier.split = 'search'
