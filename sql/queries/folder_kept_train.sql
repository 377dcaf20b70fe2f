-- One of $files, which hold earlier data, with the number of its train rows that are still in the train split.
select parse_filename(filename, true) as samples, count(*) as kept
from read_parquet($files::varchar[], filename = true, hive_partitioning = false)
where split = 'train' and sample_id in (select sample_id from scored_ids where split = 'train')
group by filename
