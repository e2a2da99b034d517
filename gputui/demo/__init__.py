"""Simulated hardware behind a real SSH server. Everything above the hardware is the real gputui."""
