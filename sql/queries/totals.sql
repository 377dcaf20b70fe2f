-- The workspace in one row: search samples, iterations, and all that has been paid.
select
    (select count(*) from scored_samples where split = 'search') as n,
    (select count(*) from iterations) as iterations,
    coalesce(fsum(cost_usd), 0) as spent_usd,
    coalesce(sum(input_tokens + output_tokens), 0)::bigint as spent_tokens
from charges
