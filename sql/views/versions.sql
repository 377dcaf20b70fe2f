-- The files that were registered under a name. Editing a file adds a version.
select
    serial,  -- order of registration
    candidate,  -- the candidate's name
    version,  -- digest of the files
    -- whether the name means this version now
    rank() over (partition by candidate order by serial desc) = 1 as is_current,
    split_part(parent, '@', 1) as parent,  -- the candidate that it changes
    hypothesis,  -- what the change should achieve
    origin,  -- `seed`, `user`, or the kind of proposer
    iteration,  -- the iteration that proposed it; 0 for seeds and your own files
    predicate,  -- which inputs the change applies to, if stated
    rejection,  -- why the checks refused it
    "commit",  -- its commit in `store/history.git`
    created_at,  -- when it was registered
    source  -- the text of harness.py; `files` lists all files
from stored('candidates')
