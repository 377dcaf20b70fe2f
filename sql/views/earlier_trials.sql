-- A search trial of a parent as it was before its file was edited, under the present data and model.
select
    parent_ref as candidate,  -- `NAME@VERSION`
    stored_trials.* exclude (candidate, version, setup, is_learning, is_comparable, is_current)
from stored_trials
join (select distinct parent, parent_version, parent_ref from parents where parent_ref <> parent)
    on candidate = parent and version = parent_version
where is_comparable and split = 'search'
