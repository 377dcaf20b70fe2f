-- An imported trajectory, failures first. It may still touch a sealed split.
select import_id, outcome, score, error, task, split, agent, model, steps, input, target, prediction
from imports
order by list_position(['failed', 'unknown', 'passed'], outcome), score, error is null, import_id
