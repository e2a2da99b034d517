"""One module for each check, installed as `gputui.checks`. docs/checks.md says how to add one."""
