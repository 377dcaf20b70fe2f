-- The present scope, and each that has $scope as either of its ids. Of those, the one that was tested last comes first.
select definition, sealed_scope = sealed_scope() as is_present
from stored('scopes')
left join (select scope as sealed_scope, max("at") as tested_at from stored('verdicts') group by scope) using (sealed_scope)
where is_present or $scope in (scope, sealed_scope)
order by tested_at desc nulls last, sealed_scope
