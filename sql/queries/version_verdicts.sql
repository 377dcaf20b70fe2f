-- A verdict on the test split that $version of $candidate was ever given. Latest first.
select
    look, incumbent, incumbent_version, metric, n, score, incumbent_score, gain, low, high, verdict, samples_needed, veto,
    scope = sealed_scope() as is_in_scope
from stored('verdicts')
where candidate = $candidate and version = $version and split = 'test'
order by "at" desc
