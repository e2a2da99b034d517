"""Sums about time and capacity. No I/O and no clock."""
