"""Checks and burn-in: what a check is, where it runs, and the run that outlives the UI."""
