-- One of $views, with its columns.
select table_name as name, list({'name': column_name, 'type': data_type, 'comment': comment} order by column_index) as columns
from duckdb_columns()
where database_name = 'catalog' and table_name in $views::varchar[]
group by table_name
order by table_name
