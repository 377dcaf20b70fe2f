"""What a workspace records: Parquet tables, blobs, the call cache, and a git history of candidates."""
