"""A folder in Harbor's format: `load` reads its `folder` and `tables`, and gives the `records` that run."""
