-- The scope, and the files that $tables have now.
select sealed_scope() as scope, list(file order by file) as files
from glob([store_files(name) for name in $tables])
