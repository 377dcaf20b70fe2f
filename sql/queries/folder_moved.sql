-- An input that a proposer could once see in the train or search split, and that is held out now.
select distinct input
from stored('samples')
where split in ('train', 'search')
    and input in (select input from samples where split not in ('train', 'search'))
order by length(input) desc, input
