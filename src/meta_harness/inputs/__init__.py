"""What users bring: datasets, documents and imported trajectories."""
