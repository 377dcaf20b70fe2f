"""A workspace's copy on S3-compatible storage, and merging with it.

The remote holds immutable `objects/`, and one small `head.json` that a conditional put replaces. A workspace
remembers what it last had in common with the remote, so that it can tell who added or removed a row.
"""
