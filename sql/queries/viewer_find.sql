-- A train or search sample that has each of $words in its id, input, target or some answer: $size after $skip.
-- Those with the words in their own text come first. $show is as in `viewer_grid`.
with wanted as (
    select [search_form(word) for word in $words::varchar[]] as words
),
tried as materialized (
    select sample_id, candidate, prediction, score from trials where split = 'search'
),
answers as (
    select sample_id, prediction, candidate, [word for word in words if contains(form, word)] as found
    from (
        select sample_id, prediction, min(candidate) as candidate, search_form(prediction) as form
        from tried
        group by sample_id, prediction
    ), wanted
),
answered as (
    select
        sample_id, flatten(list(found)) as found,
        arg_min({'candidate': candidate, 'prediction': prediction}, (-len(found), candidate, prediction)) as answer
    from answers
    where len(found) > 0
    group by sample_id
),
results as (
    select
        sample_id, count(*) as candidates, count(*) filter (score >= 1) as solved, avg(score) as score,
        min(score) < max(score) as is_disputed, max(best) < 1 as is_unsolved
    from (select sample_id, avg(score) as score, max(score) as best from tried group by sample_id, candidate)
    group by sample_id
),
texts as (
    select
        sample_id, dataset, split, input, target, words,
        -- An id is matched from its start, and not by so few letters that a word could match by chance.
        [word for word in words if contains(form, word) or (length(word) >= 6 and starts_with(lower(sample_id), word))] as own
    from (
        -- The id of a terminal task starts with its name.
        select *, search_form(concat_ws(' ', sample_id[:-14], input, target)) as form
        from samples
        where split in ('train', 'search')
    ), wanted
)
select
    sample_id, dataset, split, input, target, case when len(own) < len(words) then answer end as answer,
    candidates, solved, score, count(*) over () as total
from texts
left join answered using (sample_id)
left join results using (sample_id)
where list_has_all(list_concat(own, found), words)
    and case $show when 'disputed' then is_disputed when 'unsolved' then is_unsolved else true end
order by split = 'train', len(own) desc, length(input), sample_id
limit $size offset $skip
