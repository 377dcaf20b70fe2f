"""Calls at half the price and within a day, through Anthropic's and OpenAI's Batches APIs.

`replay.py` ends a trial at its uncached call, `queue.py` cuts such calls into batches and waits,
`sent.py` follows one batch to its end, and `apis.py` speaks to the providers. `turns.py` sends an agent's
calls, one a batch.
"""
