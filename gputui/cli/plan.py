"""`gputui plan`: when the run will finish, and the changes to its stages."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gputui.cli import completion
from gputui.cli.options import Options, encoding_option, pass_options, shared_options
from gputui.cli.output import say_json, warn
from gputui.core.errors import ExitCode, GputuiError, InputError

if TYPE_CHECKING:
    from gputui.actions.site import Site
    from gputui.core.plan_records import PlanRecord
    from gputui.core.tables.reading import Reading
    from gputui.planner.plan import Plan
    from gputui.planner.stored_plan import PlanChanges

reason_option = click.option("--reason", default="", metavar="TEXT", help="Why, for the audit log.")
on_option = click.option(
    "--on",
    metavar="DATE",
    help="The day it was done, such as 2026-10-05 or 2d (ago). [default: today]",
)


@click.group(invoke_without_command=True)
@click.option("--gpu-hours", metavar="N", help="The GPU-hours that the run needs.")
@click.option(
    "--tranche",
    "tranches",
    metavar="WEEK:GPUS",
    multiple=True,
    help="A delivery, such as 4:128. A date may stand for the week, and :SPEED may follow.",
)
@click.option(
    "--schedule",
    metavar="FILE",
    help="A vendor's deliveries, as CSV or XLSX.",
    shell_complete=completion.files,
)
@click.option("--start", metavar="DATE", help="The first day of week 0. [default: today]")
@click.option("--min-gpus", metavar="N", help="The fewest GPUs to train on. [default: 256]")
@click.option(
    "--efficiency", metavar="F", help="The share of GPU time that is useful work. [default: 0.85]"
)
@click.option(
    "--slip",
    "slips",
    metavar="TRANCHE[.STAGE]=WEEKS",
    multiple=True,
    help="Try a delay of so many weeks, or a negative one. Nothing is saved.",
)
@click.option("--svg", metavar="FILE", help="Write the timeline here too.")
@click.option(
    "--map",
    "mapped",
    metavar="COLUMN=HEADER",
    multiple=True,
    help="Read a column of --schedule from this header, as date=ETA. "
    "HEADER may be a number, as #3, or none.",
)
@click.option(
    "--gpus-per-node",
    type=click.IntRange(1, 10**6),
    metavar="N",
    help="For a schedule that counts nodes or racks.",
)
@click.option(
    "--skip-row",
    "skipped_rows",
    type=click.IntRange(1),
    metavar="ROW",
    multiple=True,
    help="Leave out this row of the schedule.",
)
@click.option(
    "--year",
    type=click.IntRange(1970, 2199),
    metavar="YEAR",
    help="The schedule's weeks are those of the calendar, and its first row is in this year.",
)
@click.option("--decimal-comma", is_flag=True, help="In the schedule, 1.024 is 1024.")
@click.option("--sheet", metavar="NAME", help="The schedule's sheet, in a workbook.")
@click.option("--day-first", "order", flag_value="day-first", help="03/04/2027 is 3 April.")
@click.option("--month-first", "order", flag_value="month-first", help="03/04/2027 is March 4.")
@click.option("--year-first", "order", flag_value="year-first", help="27/04/03 is 3 April 2027.")
@encoding_option
@shared_options
@pass_options
def plan(options: Options, /, slips: tuple[str, ...], svg: str | None, **flags: Any) -> None:
    """Project the run's finish from its tranches. It needs no cluster."""
    if name := click.get_current_context().invoked_subcommand:
        if slips or svg or any(flags.values()):
            raise InputError(f"Those flags are for a what-if. `plan {name}` takes none of them.")
        return
    from gputui.cli import plan_input
    from gputui.planner.assembly import assemble, on_paper

    site = options.site()
    settings, reading = plan_input.with_flags(site.config, **flags)
    for line in reading.lines() if reading else ():
        warn(line)
    if flags["tranches"] or flags["schedule"]:
        found = on_paper(settings, time.time())
    else:
        read_plan_record, drained = _on_record(site)
        read_plan_record = (
            read_plan_record._replace(min_gpus=None) if flags["min_gpus"] else read_plan_record
        )
        found = assemble(settings, read_plan_record, drained, time.time())
        found = found.but(promised_min_gpus=site.config.plan.min_gpus)
    _show(options, site, plan_input.slipped(found, slips), svg, reading)


@plan.command()
@click.argument("tranche", shell_complete=completion.tranches)
@click.argument("stage")
@click.argument("date")
@reason_option
@shared_options
@pass_options
def move(options: Options, tranche: str, stage: str, date: str, reason: str) -> None:
    """Give a tranche's stage a new date. The date first promised is still shown.

    DATE is a day such as 2026-10-05 or tomorrow, or a time from now such as 2w.
    """
    from gputui.core.times import parse_day

    due = parse_day(date, "DATE", "future")
    _change(options, lambda changes: changes.move(tranche, stage, due, reason))


@plan.command()
@click.argument("tranche", shell_complete=completion.tranches)
@click.argument("stage")
@on_option
@reason_option
@shared_options
@pass_options
def done(options: Options, tranche: str, stage: str, on: str | None, reason: str) -> None:
    """Mark a tranche's stage done."""
    from gputui.core.times import parse_day

    day = None if on is None else parse_day(on, "--on", "past")
    _change(options, lambda changes: changes.finish(tranche, stage, day, reason))


@plan.command()
@click.argument("tranche", shell_complete=completion.tranches)
@on_option
@reason_option
@shared_options
def accept(tranche: str, on: str | None, reason: str) -> None:
    """Accept a tranche without a burn-in, and mark all its stages done."""
    click.get_current_context().invoke(done, tranche=tranche, stage="burnin", on=on, reason=reason)


@plan.command()
@click.argument("gpus", type=click.IntRange(1, 10**9))
@reason_option
@shared_options
@pass_options
def minimum(options: Options, gpus: int, reason: str) -> None:
    """Change the fewest GPUs that the run trains on."""
    _change(options, lambda changes: changes.set_minimum(gpus, reason))


def drained_nodes(site: "Site") -> set[str] | None:
    """None if the scheduler does not affect the plan, or cannot be asked."""
    import asyncio

    from gputui.fleet.schedulers.protocol import SchedulerError

    if any(tranche.nodes for tranche in site.config.tranches) and site.scheduler:
        try:
            nodes = asyncio.run(site.scheduler.nodes())
            return {name for name, node in nodes.items() if not node.in_service}
        except SchedulerError as error:
            if not site.scheduler_is_unconfigured(error):
                warn(f"Drained nodes are not counted. {error}")
    return None


def _on_record(site: "Site") -> tuple["PlanRecord", set[str] | None]:
    from gputui.core.plan_records import PlanRecord
    from gputui.planner.stored_plan import read_plan_record

    drained = drained_nodes(site)
    return read_plan_record(
        site, time.time()
    ) if site.database_path.exists() else PlanRecord(), drained


def _change(options: Options, change: Callable[["PlanChanges"], None]) -> None:
    from gputui.planner.assembly import assemble
    from gputui.planner.stored_plan import PlanChanges, read_plan_record

    site = options.site()
    before, drained = _on_record(site)
    change(PlanChanges(site, assemble(site.config, before, drained, time.time())))
    _show(
        options,
        site,
        assemble(site.config, read_plan_record(site, time.time()), drained, time.time()),
    )


def _show(
    options: Options,
    site: "Site",
    found: "Plan",
    svg: str | None = None,
    reading: "Reading | None" = None,
) -> None:
    from gputui.cli.plan_output import print_projection
    from gputui.planner import exports, timeline_svg
    from gputui.planner.projection import Projection

    projection = Projection(found)
    if svg is not None:
        try:
            Path(svg).write_text(
                timeline_svg.svg(projection, site.config.fleet.name), encoding="utf-8"
            )
        except OSError as error:
            raise GputuiError(f"Cannot write {svg}: {error.strerror}. Check --svg.") from None
    if options.json:
        schedule = {"schedule": reading.as_json()} if reading else {}
        say_json(exports.projection_json(projection) | schedule)
    else:
        print_projection(projection)
    sys.exit(ExitCode.FAILED if projection.finish is None else ExitCode.OK)
