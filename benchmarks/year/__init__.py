"""A year of the default schedule, with a scripted model and a scripted proposer."""
