"""The home of on-demand hardware checks, installed as `gputui.checks`."""
