-- A dataset with the last setup under which a candidate of $scope ran on it, among the setups that no stored scope has.
with known as (
    select unnest(definition ->> '$.setups.*') as setup from stored('scopes')
    union all
    select unnest(setups) from stored('transfers') where transfer <> ''
)
select dataset, arg_max(setup, started_at) as setup
from stored('trials')
semi join (from standings where scope = $scope) using (candidate, version)
anti join known using (setup)
where split = 'search'
group by dataset
