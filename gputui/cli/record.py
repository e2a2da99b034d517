"""The monitor with no screen."""

import contextlib
import json
from typing import TYPE_CHECKING

import click

from gputui.cli.options import Options, pass_options, shared_options
from gputui.cli.output import say
from gputui.core.text import timestamp

if TYPE_CHECKING:
    from gputui.monitoring.event_log import LogEntry


@click.command()
@click.option(
    "--listen",
    metavar="[HOST:]PORT",
    help="Serve Prometheus metrics at /metrics: on loopback, unless a host is given.",
)
@shared_options
@pass_options
def record(options: Options, listen: str | None) -> None:
    """Keep recording the fleet, with no screen.

    It prints a line when a finding begins or ends, and runs until SIGTERM or SIGINT. It waits for
    a scheduler or a database that is down, and follows nodes that join the scheduler. It sends
    alerts to the config's webhooks, and drains or recovers nodes as far as `[auto]` allows.
    """
    import asyncio
    import signal

    from gputui.monitoring.alerts.sinks import AlertSinks
    from gputui.monitoring.event_log import EventLog
    from gputui.monitoring.service import keep_recording
    from gputui.recovery.automation import Automation

    site = options.site()
    log = EventLog(lambda entry: _print(entry, options.json))
    automation = Automation(site, log)
    sinks = AlertSinks(site, listen, log)
    click.get_current_context().call_on_close(sinks.close)

    async def until_signalled() -> None:
        task = asyncio.create_task(keep_recording(site, log, [sinks.run, automation.run]))

        def stop() -> None:
            if not task.cancelling():  # a second signal must not cut the last write short
                task.cancel()

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, stop)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    asyncio.run(until_signalled())
    log.note("stopped", "on a signal")


def _print(entry: "LogEntry", as_json: bool) -> None:
    at = timestamp(entry.at)
    about = f"{entry.node or 'fleet'} {entry.severity} {entry.rule}: " if entry.rule else ""
    with contextlib.suppress(OSError):  # a log that is full or closed must not end the recording
        if as_json:
            click.echo(json.dumps(entry._asdict() | {"at": at}))
        else:
            say(f"{at} {entry.event} {about}{entry.text}")
