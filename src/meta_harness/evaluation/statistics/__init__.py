"""Paired comparisons of candidates. Pure arithmetic on arrays; `load` alone reads the store."""
