"""Commands that run checks: check, and burnin with its subcommands."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gputui.cli import completion
from gputui.cli.acting import finish
from gputui.cli.options import Options, encoding_option, pass_options, shared_options, yes_option
from gputui.cli.output import aligned, confirm, say, say_json, warn
from gputui.cli.recover import conclude_recovery
from gputui.core.errors import ExitCode, InputError
from gputui.core.text import counted, timestamp

if TYPE_CHECKING:
    from gputui.actions.site import Site

_run_argument = click.argument("run_id", metavar="ID", type=click.IntRange(min=1))
_wait_option = click.option("--wait", is_flag=True, help="Show progress until it ends.")
_busy_option = click.option("--on-busy", is_flag=True, help="Load nodes that are in use, too.")
_SUFFIXES = {".md": "md", ".csv": "csv", ".xml": "junit", ".html": "html", ".htm": "html"}


@click.command()
@click.argument("name", required=False, shell_complete=completion.checks)
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Change a setting.")
@click.option("--list", "listing", is_flag=True, help="Show the checks and their settings.")
@_busy_option
@click.option("-y", "--yes", is_flag=True, expose_value=False, hidden=True)
@shared_options
@pass_options
def check(
    options: Options, name: str | None, assignments: Sequence[str], listing: bool, on_busy: bool
) -> None:
    """Run one check on the nodes given with -w."""
    import asyncio

    from gputui.burnin.control import RunControl
    from gputui.burnin.suites import single_check
    from gputui.cli import burnin_output

    site = options.site()
    if listing:
        burnin_output.list_checks(options, site.config)
        return
    if name is None:
        raise InputError("Name a check. `gputui check --list` shows them.")
    for assignment in (a for a in assignments if "=" not in a):
        raise InputError(f"--set {assignment[:40]} has no value. Write --set KEY=VALUE.")
    suite = single_check(name, dict(a.split("=", 1) for a in assignments), site.config)
    if not options.nodes and suite.steps[0].check.loads:
        raise InputError(f"{name} loads the nodes that it runs on. Name them with -w.")
    control = RunControl(site)

    async def start() -> int:
        from gputui.core import hostlist

        target = hostlist.compress(site.config.fleet.nodes or await site.hosts())
        return await control.start(await control.propose(target, suite, False, on_busy))

    run_id = asyncio.run(start())
    try:
        burnin_output.follow(site.store.runs, run_id)
    except KeyboardInterrupt:
        warn("Cancelling…")
        asyncio.run(control.cancel(run_id))
    burnin_output.conclude(options, site.store.runs, run_id)


@click.group()
@shared_options
def burnin() -> None:
    """Accept hardware: run a suite of checks, and report."""


@burnin.command()
@click.argument("target", metavar="TRANCHE_OR_NODES", shell_complete=completion.nodes)
@click.option("--suite", default="quick", show_default=True, metavar="NAME", help="Or a file.")
@encoding_option
@_wait_option
@yes_option
@_busy_option
@click.option("--release", is_flag=True, help="Undrain the nodes that pass, when it ends.")
@click.option("--no-preflight", is_flag=True, help="Do not ask the nodes first what they lack.")
@click.option("--dry-run", is_flag=True, help="Show the plan and the pre-flight; start nothing.")
@shared_options
@pass_options
def start(
    options: Options,
    target: str,
    suite: str,
    encoding: str | None,
    wait: bool,
    yes: bool,
    on_busy: bool,
    release: bool,
    no_preflight: bool,
    dry_run: bool,
) -> None:
    """Drain nodes, wait for their jobs, and run a suite.

    A pre-flight first says which steps cannot complete, and why. The run is a process of its own,
    and goes on after you log out.
    """
    import asyncio
    import dataclasses

    from gputui.burnin.control import RunControl
    from gputui.burnin.suites import estimate, load_suite
    from gputui.cli import burnin_output
    from gputui.core import hostlist

    site = options.site()
    chosen, control = load_suite(suite, site.config, encoding), RunControl(site)
    proposal = asyncio.run(control.propose(target, chosen, on_busy=on_busy))
    nodes = proposal.nodes
    warn(f"{chosen.name} on {counted(len(nodes), 'node')}: {hostlist.compress(nodes)}")
    for line in (
        *aligned([(f"  {s.name}", estimate(s.expected_s)) for s in proposal.steps]),
        *proposal.notes,
    ):
        warn(line)
    warn(f"It should take about {proposal.takes}.")
    problems = None if no_preflight else burnin_output.preflight(control, proposal)
    if dry_run:
        if options.json:
            found = None if problems is None else list(map(dataclasses.asdict, problems))
            say_json({"nodes": nodes, "expected_s": proposal.expected_s, "preflight": found})
        sys.exit(ExitCode.UNKNOWN if any(p.stops for p in problems or ()) else ExitCode.OK)
    if not yes:
        confirm("Start?")
    _after_launch(options, site, asyncio.run(control.start(proposal, release=release)), wait)


@burnin.command()
@_run_argument
@click.option("--retry-failed", is_flag=True, help="Rerun what did not pass.")
@_wait_option
@click.option("-y", "--yes", is_flag=True, expose_value=False, hidden=True)
@shared_options
@pass_options
def resume(options: Options, run_id: int, retry_failed: bool, wait: bool) -> None:
    """Resume a run whose process died. Finished work is not repeated."""
    import asyncio

    from gputui.burnin.control import RunControl

    site = options.site()
    asyncio.run(RunControl(site).resume(run_id, retry_failed))
    _after_launch(options, site, run_id, wait)


@burnin.command()
@_run_argument
@click.option("-y", "--yes", is_flag=True, expose_value=False, hidden=True)
@shared_options
@pass_options
def cancel(options: Options, run_id: int) -> None:
    """Stop a run, and end its processes on every node."""
    import asyncio

    from gputui.burnin.control import RunControl
    from gputui.cli import burnin_output

    site = options.site()
    if left := asyncio.run(RunControl(site).cancel(run_id)):
        warn(left)
    burnin_output.show(options, site.store.runs, run_id)


@burnin.command()
@_run_argument
@yes_option
@shared_options
@pass_options
def release(options: Options, run_id: int, yes: bool) -> None:
    """Undrain the nodes that a run drained and that passed."""
    import asyncio

    from gputui.burnin.control import RunControl
    from gputui.core import hostlist
    from gputui.core.check_results import releasable
    from gputui.store.locks import on_lock_wait

    on_lock_wait.set(warn)
    site = options.site()
    control, runs = RunControl(site), site.store.runs
    passed = releasable(runs.get(run_id), runs.results(run_id))
    failed = runs.failed_checks(passed)
    if not passed:
        warn(f"Run {run_id} holds no node that has passed.")
    elif (nodes := [node for node in passed if node not in failed]) and not yes:
        confirm(f"Release {hostlist.compress(nodes)}?")
    finish(options, asyncio.run(control.release(run_id)))


@burnin.command(name="list")
@click.option(
    "--limit", default=20, type=click.IntRange(1, 10**6), show_default=True, help="The newest N."
)
@shared_options
@pass_options
def list_runs(options: Options, limit: int) -> None:
    """List the runs, newest first."""
    from gputui.cli import burnin_output

    runs = options.site().store.runs
    recent = [(run, runs.results(run.id)) for run in runs.recent(limit)]
    if options.json:
        say_json({"runs": [burnin_output.run_json(run, results) for run, results in recent]})
        return
    rows = [
        (
            str(run.id),
            timestamp(run.started_at),
            run.state,
            run.suite,
            run.target[:40],
            burnin_output.tally(run, results),
        )
        for run, results in recent
    ]
    heading = ("ID", "STARTED", "STATE", "SUITE", "ON", "NODES")
    for line in (
        aligned([heading, *rows]) if rows else ["No run yet: see `gputui burnin start -h`."]
    ):
        say(line)


@burnin.command()
@_run_argument
@_wait_option
@click.option("--output", nargs=2, metavar="NODE STEP", help="Print a step's raw output.")
@shared_options
@pass_options
def show(options: Options, run_id: int, wait: bool, output: tuple[str, str] | None) -> None:
    """Show a run's results."""
    from gputui.cli import burnin_output

    store = options.site().store
    runs = store.runs
    if output:
        burnin_output.show_raw(options, runs, run_id, *output)
        return
    if runs.get(run_id).kind == "recovery":
        conclude_recovery(options, store, run_id, wait=wait)
    if wait:
        burnin_output.follow(runs, run_id)
    burnin_output.conclude(options, runs, run_id)


@burnin.command()
@_run_argument
@click.option(
    "--format",
    "form",
    type=click.Choice(["md", "csv", "junit", "html"]),
    help="[default: by the suffix of --output, or md]",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Or a folder, for all four.",
)
@click.option("--order", metavar="TEXT", help="The order's number. [default: the tranche's]")
@click.option("--vendor", metavar="TEXT", help="Who delivered. [default: the tranche's]")
@click.option("--buyer", metavar="TEXT", help="Who accepts. [default: the tranche's]")
@shared_options
@pass_options
def report(
    options: Options,
    run_id: int,
    form: str | None,
    output: Path | None,
    order: str | None,
    vendor: str | None,
    buyer: str | None,
) -> None:
    """Write a run's report: Markdown, CSV, JUnit XML or one HTML page.

    Markdown and HTML have each figure's threshold, the serials, and a block to sign.
    """
    from gputui.burnin import reports
    from gputui.burnin.reports.order import order_of
    from gputui.cli import burnin_output

    site = options.site()
    runs = site.store.runs
    if options.json and output is None:
        burnin_output.show(options, runs, run_id)
        return
    record = runs.record(run_id)
    ordered = order_of(record.run, site.config.tranches, order=order, vendor=vendor, buyer=buyer)
    if output is None:
        sys.stdout.buffer.write(reports.render(record, form or "md", ordered).encode())
        return
    files = {output: form or _SUFFIXES.get(output.suffix.lower(), "md")}
    if output.is_dir():
        suffixes = {chosen: suffix for suffix, chosen in reversed(_SUFFIXES.items())}
        files = {
            output / f"burnin-{run_id}{suffixes[f]}": f
            for f in ([form] if form else reports.FORMATS)
        }
    for path, chosen in files.items():
        try:
            path.write_bytes(reports.render(record, chosen, ordered).encode())
        except OSError as error:
            raise InputError(
                f"Cannot write {path}: {error.strerror}. Name another place."
            ) from None
        warn(f"Wrote {path}.")
    if options.json:
        say_json({"files": list(map(str, files))})


def _after_launch(options: Options, site: "Site", run_id: int, wait: bool) -> None:
    from gputui.cli import burnin_output

    runs = site.store.runs
    if runs.get(run_id).kind == "recovery":
        conclude_recovery(options, site.store, run_id, wait=wait)
    if wait:
        try:
            burnin_output.follow(runs, run_id)
        except KeyboardInterrupt:
            warn(f"Run {run_id} goes on. `gputui burnin cancel {run_id}` stops it.")
        burnin_output.conclude(options, runs, run_id)
    elif options.json:
        burnin_output.show(options, runs, run_id)
    else:
        say(f"Run {run_id} is under way. Follow it with `gputui burnin show {run_id} --wait`.")
