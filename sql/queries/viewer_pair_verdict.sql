-- The latest sealed verdict between the two $names that still holds, whichever was the incumbent.
select candidate, incumbent, verdict, gain, low, high, n, veto
from verdicts
where is_current and split = 'test' and list_contains($names, candidate) and list_contains($names, incumbent)
    and candidate <> incumbent
order by "at" desc
limit 1
