-- A trial of the search sample $sample.
select
    candidate, repeat, score, status, shortened(prediction, 300) as prediction, hash(prediction) as answer_key,
    shortened(error, 300) as error, input_tokens + output_tokens as tokens, cost_usd
from trials
where split = 'search' and sample_id = $sample
order by candidate, repeat
