-- A judged candidate that a search would score again after the next change of data.
select candidate
from rescoring
join statuses using (candidate)
where status not in ('pending', 'dropped') and (
    is_baseline
    or candidate in (select candidate from standings where place > 0 and serial = (select max(serial) from standings))
)
