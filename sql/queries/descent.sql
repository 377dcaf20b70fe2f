-- The version $serial or one of its ancestors, back to the nearest seed. Oldest first.
with recursive edges as materialized (  -- Or the views would be computed again for each generation.
    select ancestry.*, origin as parent_origin from ancestry join versions on versions.serial = parent_serial
),
line as (
    select serial, origin, candidate as ref from versions where serial = $serial
    union
    select parent_serial, parent_origin, parent_ref from line join edges using (serial) where origin <> 'seed'
)
select candidate, ref, version, line.origin, hypothesis
from line
join versions using (serial)
order by line.origin <> 'seed', serial
