"""Labelled files in, samples out."""
