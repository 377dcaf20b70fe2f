"""The bill of a five-iteration search, against that of 0.2.0."""
