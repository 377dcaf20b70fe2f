-- A trial whose row names its source documents, and whether their text reached the model.
with checks as (
    select candidate, trial_id, input as sources, output as outcome, detail from stored_steps where kind = 'sources'
)
select
    candidate,
    dataset,
    split,
    sample_id,
    repeat,
    score,
    sources,  -- the documents that the row names
    -- `retrieved`; `document missed` where no text of a source was in the prompts; or `passage missed` where some
    -- was, but not the words of the label, which the source has
    outcome,
    (detail -> 'shown')::varchar[] as shown,  -- the documents that the prompts quote
    trial_id  -- joins trials and steps
from checks
join trials using (candidate, trial_id)
