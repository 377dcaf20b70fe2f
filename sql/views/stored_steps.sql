-- Any step ever stored, also of a trial that is out of date or was lost in a crash. `steps` has the current ones.
select *
from stored('steps')
