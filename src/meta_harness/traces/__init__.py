"""Trajectories into a workspace, and out of it."""
