"""The documents that a harness can search, served by the host."""
