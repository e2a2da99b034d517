"""The command that ends a shift."""

import time

import click

from gputui.cli.options import Options, pass_options, shared_options
from gputui.cli.output import say, say_json
from gputui.cli.watch import watched, window_option
from gputui.core.errors import GputuiError, InputError


@click.command()
@click.option(
    "--since",
    "start",
    default="12h",
    metavar="TIME",
    show_default=True,
    help="When the shift began, such as 8h or '2026-10-05 06:00'.",
)
@click.option("--note", metavar="TEXT", help="Store this for the next shift. Every UI shows it.")
@window_option("How long to watch for what is open now.")
@shared_options
@pass_options
def handover(options: Options, start: str, note: str | None, window: float) -> None:
    """Print one page for the next shift, to paste into a chat.

    It has what is open, the nodes that are out, repairs, acknowledgements, runs under way, what
    automation did, and what you did. A long list is grouped and counted; --json has all of it.
    """
    from gputui.actions.handover_note import checked_note, leave_note
    from gputui.actions.site import operator_name
    from gputui.core.text import minute
    from gputui.core.times import moment
    from gputui.monitoring.handover import as_json, gather
    from gputui.monitoring.handover_page import page
    from gputui.monitoring.monitor import Monitor

    site, now = options.site(), time.time()
    if (since := moment(start, now, "--since")) > now:
        raise InputError(
            f"--since is {minute(since)} UTC, which is in the future. "
            "Give the start of the shift, such as 8h."
        )
    if note is not None:
        site.refuse_if_read_only()
        checked_note(note)
    live: Monitor | GputuiError
    try:
        live = watched(options, window)
    except InputError:
        raise
    except GputuiError as error:  # such as a silent scheduler: the database still has its part
        live = error
    if note is not None:
        leave_note(site, note)
    found = gather(site, live, operator_name(), since, time.time())
    if options.json:
        say_json(as_json(found))
    else:
        for line in page(found):
            say(line)
