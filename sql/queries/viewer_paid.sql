-- What one run paid.
select run_id, fsum(cost_usd) as usd, sum(input_tokens + output_tokens)::bigint as tokens
from charges
group by run_id
