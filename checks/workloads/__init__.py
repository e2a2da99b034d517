"""The node side of checks: torch programs, sent with each step and run as `workloads.NAME`.

They import torch, the standard library and each other, relatively, and run on Python 3.9 and later.
"""
