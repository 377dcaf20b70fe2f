-- A math trial that was graded: how it ended, by which route, and what retrieval did for it.
with graded as (
    select candidate, trial_id, output as outcome, detail ->> 'route' as route, detail ->> 'retrieved' as retrieved
    from steps
    where kind = 'verdict' and not has_labels()
),
baseline as (
    select dataset, split, sample_id, avg(score) >= 0.5 as solved
    from stored_trials
    where candidate = 'no_retrieval' and is_current and not is_learning and not has_labels()
    group by dataset, split, sample_id
)
select
    candidate,
    dataset,
    split,
    sample_id,
    repeat,
    outcome,  -- `right`, `cut_off`, `no_answer` or `wrong_answer`
    route,  -- what the harness logged as `route`, if anything
    -- `helped`, `hurt` or `changed nothing`, against `no_retrieval` on the same sample; `unused` where nothing
    -- was retrieved, and `not compared` where that seed has no trial
    case
        when retrieved = 'false' then 'unused'
        when solved is null then 'not compared'
        when solved = (score = 1) then 'changed nothing'
        when solved then 'hurt'
        else 'helped'
    end as retrieval,
    trial_id
from trials
join graded using (candidate, trial_id)
left join baseline using (dataset, split, sample_id)
