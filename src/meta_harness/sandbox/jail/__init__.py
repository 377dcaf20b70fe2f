"""Supervises one locally confined program. It is a process of its own, on the standard library alone."""
