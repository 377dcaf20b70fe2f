-- One erasure. It holds ids and digests, and none of the person's words.
select
    erasure_id,  -- digest of whom and what it names
    "at",
    people,  -- SHA-256 of each identifier that was given
    len(words) as words,  -- how many texts were given
    request_ids,  -- the requests that were erased
    import_ids,  -- the imported trajectories that were erased
    input_keys  -- digests of their inputs that were labelled or in the data
from stored('erasures')
order by "at"
