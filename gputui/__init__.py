"""A terminal UI for on-call operators of GPU clusters."""
