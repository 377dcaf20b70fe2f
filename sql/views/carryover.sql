-- Another name for `rescoring`.
from rescoring
