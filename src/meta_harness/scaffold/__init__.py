"""Makes a workspace: its splits and its `meta-harness.toml`."""
