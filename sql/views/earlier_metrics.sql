-- A row that `metrics` would have for `earlier_trials`.
from metrics_over(earlier_trials)
