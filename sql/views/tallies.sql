-- Another name for `trial_totals`.
from trial_totals
