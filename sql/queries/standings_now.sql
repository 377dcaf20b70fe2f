-- A leader among the proposals, best first, or a judged candidate that `standings` lacks.
with ranked as (
    select candidate, row_number() over (order by leaderboard.rank) as rank
    from leaderboard
    where origin not in ('seed', 'user')
),
chosen as (
    select candidate, false as is_waiting, rank
    from ranked
    where rank <= $best or candidate in (select candidate from frontier)
    union all
    -- An earlier leader stays on the list until it is scored again, even over several changes of data.
    select candidate, true, place
    from rescoring
    join statuses using (candidate)
    where status = 'pending' and place is not null
),
leaders as (
    select candidate, row_number() over (order by is_waiting, rank) as place from chosen qualify place <= $most
)
select candidate, version, place
from statuses
join versions using (candidate, serial)
left join leaders using (candidate)
where place is not null or (
    status in ('evaluated', 'eliminated') and (candidate, version) not in (select (candidate, version) from standings)
)
order by place nulls last, serial
