-- A trial that scored less than 1, with its cause.
with endings as (  -- Only a trial's last call counts, since the harness may have recovered from an earlier one.
    select
        candidate,
        trial_id,
        arg_max(
            -- Few calls end in these ways, and parsing every call's detail is slow.
            case
                when regexp_matches(detail, '": ?"(length|refusal|filtered)"')
                    then coalesce(detail ->> 'stop_reason', detail ->> 'kind', '')
                else ''
            end,
            step
        ) as ending
    from stored_steps
    where kind = 'model'
    group by candidate, trial_id
),
classified as (
    select
        *,
        list_has_all(dataset_labels()[dataset], predictions) as is_in_set,
        case
            when ending = 'filtered' and status in ('ok', 'error', 'invalid_output') then 'filtered'
            when ending = 'refusal' and status in ('ok', 'error', 'invalid_output') then 'refused'
            when status = 'error' then 'crash'
            when status = 'oom' then 'out_of_memory'
            when status <> 'ok' then status
            when ending = 'length' and not (has_labels() and is_in_set and len(predictions) > 0) then 'cut_off'
            when reached = 'retrieved' then 'retrieved_answered_wrongly'
            when reached is not null then 'not_retrieved'
            when not has_labels() then coalesce(outcome, 'wrong_answer')
            when not is_in_set then 'label_outside_set'
            when retrieved_labels is null then 'wrong_label'
            when list_has_all(retrieved_labels, targets) then 'retrieved_not_chosen'
            else 'never_retrieved'
        end as cause
    from trials
    left join (select candidate, trial_id, outcome, route, retrieval from math_outcomes) using (candidate, trial_id)
    left join (select candidate, trial_id, outcome as reached from retrievals) using (candidate, trial_id)
    left join endings using (candidate, trial_id)
    where score < 1
)
select
    candidate,
    dataset,
    split,
    sample_id,
    repeat,
    -- `crash`, `timeout`, `out_of_memory`, `invalid_output`, `label_outside_set`, `never_retrieved`,
    -- `retrieved_not_chosen`, or `wrong_label` where nothing labelled was retrieved. Without labels:
    -- `wrong_answer`, in math also `no_answer`, and for a row that names its source documents `not_retrieved` or
    -- `retrieved_answered_wrongly`. Where the last reply was `refused` by the model, `filtered`
    -- by the provider or `cut_off` at its limit, that
    cause,
    -- the error with its values masked, and where it was raised; in math, the route and what retrieval did;
    -- for `not_retrieved`, the `outcome` in `retrievals`
    concat_ws(
        ' at ',
        error_wording(error),
        error_site,
        case when cause = 'not_retrieved' then reached end,
        coalesce('route ' || route || ', ', '') || 'retrieval ' || retrieval
    ) as signature,
    input,  -- what the harness is given
    target,
    prediction,
    error
from classified
