-- Whose a served request, an imported trajectory or a labelled input is, where its sender said so.
select distinct on (person, request_id, import_id, input_key)
    person,  -- the sender's own identifier, which `erase --person` takes
    "at",
    request_id,
    import_id,
    input_key
from stored('people')
order by "at"
