-- A scored or eliminated candidate, in one record of the leaders. It has no score, which new data would outdate.
select
    serial,  -- order of the records
    scope,  -- digest of the data, model and objective at the time
    candidate,
    version,
    place  -- from 1 among the leaders; null for the others, each of which is listed once
from stored('standings')
