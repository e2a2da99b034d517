"""The command line. Commands import what they need when they run, so that --help is instant."""

import contextlib
import gc
import io
import sys

import click

from gputui.cli import (
    acks,
    alerts,
    capacity,
    changes,
    completion,
    explain,
    history,
    jobs,
    plan,
    record,
    repairs,
    replay,
    reports,
    runs,
    screens,
    setup,
    timing,
)
from gputui.cli.options import Options, shared_options
from gputui.cli.output import warn
from gputui.errors import GputuiError


@click.group(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gputui")
@shared_options
@click.pass_context
def gputui(context: click.Context) -> None:
    """Watch a GPU fleet over SSH, find the sick node, and drain it with a key.

    With no command it opens the live fleet. To look around first, run `gputui demo`.

    Exit codes: 0 all is well; 1 something is unhealthy, failed or was refused; 2 bad usage or
    input; 3 nothing failed, but something is unknown.
    """
    if context.invoked_subcommand is None:
        context.invoke(reports.status if context.ensure_object(Options).json else screens.live)


for _command in (
    reports.status,
    jobs.jobs,
    explain.explain,
    reports.audit,
    record.record,
    acks.since,
    acks.ack,
    acks.unack,
    alerts.alerts,
    changes.drain,
    changes.undrain,
    changes.pause,
    changes.unpause,
    repairs.repair,
    repairs.collect,
    runs.check,
    runs.burnin,
    history.history,
    replay.replay,
    plan.plan,
    capacity.capacity,
    timing.run,
    timing.hook,
    setup.init,
    setup.doctor,
    setup.trust,
    screens.demo,
    completion.completion,
):
    gputui.add_command(_command)


def main() -> None:
    gc.set_threshold(20_000)  # or the collector walks each library again and again as it loads
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        gputui(prog_name="gputui")
    except GputuiError as error:
        with contextlib.suppress(BrokenPipeError):
            warn(f"gputui: {error}")
        sys.exit(error.exit_code)
