"""Prefect flows. They own order and reporting; the work is the library's."""

import os

# Prefect starts its analytics when it is imported, so this cannot wait for a function call.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
