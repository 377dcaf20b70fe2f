-- A setup that the present source of one of $candidates has been tried under.
select distinct setup
from stored('trials')
semi join (select candidate, version from versions where is_current) using (candidate, version)
where candidate in $candidates::varchar[]
