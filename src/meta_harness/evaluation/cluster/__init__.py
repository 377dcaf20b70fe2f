"""Sandboxes on the workers of a Dask cluster. Keys, grading, budget and store stay with the coordinator."""
