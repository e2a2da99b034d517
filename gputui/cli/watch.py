"""For commands that watch the fleet for a moment, and then report."""

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from gputui.cli.options import F
from gputui.cli.output import warn
from gputui.core.errors import InputError
from gputui.core.text import counted

if TYPE_CHECKING:
    from gputui.cli.options import Options
    from gputui.monitoring.monitor import Monitor

_MAX_WINDOW_S = 86_400


def window_option(text: str) -> Callable[[F], F]:
    return click.option("--window", default=5.0, metavar="SECONDS", show_default=True, help=text)


def watched(options: "Options", window_s: float) -> "Monitor":
    import asyncio

    from gputui.monitoring.monitor import Monitor

    if not 0 <= window_s <= _MAX_WINDOW_S:
        raise InputError(f"--window is {window_s:g}. Give seconds from 0 to {_MAX_WINDOW_S:,}.")
    site = options.site()

    async def watch() -> Monitor:
        monitor = Monitor(site, await site.hosts(), attach=True)
        if sys.stderr.isatty():
            warn(f"Watching {counted(len(monitor.nodes), 'node')} for {window_s:g} s…")
        async with monitor.running():
            await monitor.watch(window_s)
        await monitor.settle_jobs(time.time())
        return monitor

    return asyncio.run(watch())
