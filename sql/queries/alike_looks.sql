-- A verdict on the test split in a look before number $number, at the samples $ids and by the metric $metric.
select look_id, looks.look, candidates, candidate, version, incumbent_version, score, incumbent_score, gain, low, high, alpha
from looks
join stored('verdicts') using (look_id)
where looks.look < $number and not told_nothing_new and split = 'test' and metric = $metric
    and list_has_all(sample_ids, $ids) and n = len($ids)
order by looks.look, look_id
