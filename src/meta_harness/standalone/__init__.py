"""The import path that folders exported by 0.2.0 use. The code is in `release/standalone.py`."""
