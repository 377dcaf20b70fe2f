-- One trial on the search split, beside that of the parent's version that the candidate was made from.
with children as (  -- A lookup, since given a third table to join the planner may first pair every candidate with every other.
    select *, (
        select map(list(candidate), list(parent_ref)) from parents semi join (from versions where is_current) using (serial)
    )[candidate] as parent_ref
    from trials
),
compared as (
    select candidate, split, sample_id, repeat, prediction, score, behavior from trials
    union all
    select candidate, split, sample_id, repeat, prediction, score, behavior from earlier_trials
)
select
    child.candidate,
    split_part(earlier.candidate, '@', 1) as parent,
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
join compared as earlier
    on earlier.candidate = child.parent_ref and earlier.sample_id = child.sample_id and earlier.repeat = child.repeat
where child.split = 'search' and earlier.split = 'search'
