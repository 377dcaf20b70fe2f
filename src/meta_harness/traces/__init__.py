"""Trajectories into and out of a workspace. `inputs/traces/` reads the formats of other tools."""
