"""Runs inside training jobs, on the standard library and a torch that is imported late."""
