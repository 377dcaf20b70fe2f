-- The latest scope, other than the present one, in which one of $candidates was judged; with none given, any.
select scope
from standings
semi join (select candidate, version from versions where is_current) using (candidate, version)
where scope <> current_scope() and (len($candidates::varchar[]) = 0 or candidate in $candidates::varchar[])
order by serial desc
limit 1
