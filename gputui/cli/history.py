"""`gputui history`: what has failed, and whether a part, a batch or a site is the cause."""

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from gputui.cli import history_edit, history_import, history_warranty
from gputui.cli.options import F, Options, pass_options, shared_options
from gputui.cli.output import say_json
from gputui.core.errors import InputError

if TYPE_CHECKING:
    from gputui.core.history_records import Scope
    from gputui.history.groups import By
    from gputui.history.queries import HistoryQueries

_SHOWN_GROUPS = 20
_WEEK_MINUTES = 10_080

csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")


def scope_options(command: F) -> F:
    options: list[Callable[[F], F]] = [
        click.option(
            "--since", metavar="TIME", help="From this time: a date, today, or 90d (ago)."
        ),
        click.option("--until", metavar="TIME", help="Before this time."),
        click.option("--tranche", metavar="NAME", help="Only this tranche's nodes."),
        click.option("--batch", metavar="NAME", help="Only this batch."),
        click.option("--rack", metavar="NAME", help="Only this rack."),
        click.option("--component", metavar="NAME", help="Only this component."),
        click.option(
            "--merge-minutes",
            type=click.IntRange(0, _WEEK_MINUTES),
            default=60,
            show_default=True,
            help="A node's faults that are this close are one incident.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.group(invoke_without_command=True)
@click.option(
    "--by",
    type=click.Choice(["component", "node", "batch", "rack", "serial"], case_sensitive=False),
    default="component",
    show_default=True,
    help="What to count incidents by.",
)
@scope_options
@csv_option
@shared_options
@pass_options
def history(options: Options, /, by: "By", as_csv: bool, **filters: Any) -> None:
    """Say what has failed, which nodes keep failing, and if a batch or a site is to blame."""
    context = click.get_current_context()
    if name := context.invoked_subcommand:
        source = click.core.ParameterSource.COMMANDLINE
        if any(context.get_parameter_source(flag) is source for flag in (*filters, "as_csv")):
            raise InputError(f"Filters and --csv go after `{name}`, if it takes them.")
        return
    from gputui.cli.history_output import print_gaps, print_review
    from gputui.history import exports
    from gputui.history.analysis import review
    from gputui.history.groups import groups

    queries, scope = _scoped(options, **filters)
    selection = queries.select(scope)
    if as_csv:
        exports.write_groups(sys.stdout, by, groups(selection, by))
    elif options.json:
        gaps = [gap.as_json() for gap in queries.gaps(scope)]
        say_json(exports.review_json(review(selection), groups(selection, by)) | {"gaps": gaps})
    else:
        print_review(review(selection), by, groups(selection, by, _SHOWN_GROUPS + 1), _SHOWN_GROUPS)
        print_gaps(queries.gaps(scope))


@history.command("list")
@scope_options
@click.option(
    "--limit",
    type=click.IntRange(1),
    help="List only the newest N. [default: 50; all with --csv or --json]",
)
@click.option("--dismissed", is_flag=True, help="List those that were dismissed, unfiltered.")
@csv_option
@shared_options
@pass_options
def list_(
    options: Options, /, limit: int | None, dismissed: bool, as_csv: bool, **filters: Any
) -> None:
    """List incidents, newest first, or export them."""
    from gputui.cli.history_output import print_incidents
    from gputui.history import exports

    queries, scope = _scoped(options, **filters)
    limit = limit if as_csv or options.json else limit or 50
    incidents = queries.dismissed()[:limit] if dismissed else queries.incidents(scope, limit)
    if as_csv:
        exports.write_faults(sys.stdout, incidents)
    elif options.json:
        say_json({"incidents": [exports.incident_json(incident) for incident in incidents]})
    else:
        print_incidents(list(incidents))


@history.command()
@click.argument("incident_id", metavar="ID", type=int)
@shared_options
@pass_options
def show(options: Options, incident_id: int) -> None:
    """Show an incident: its faults, their evidence, notes, and the kernel's lines."""
    from gputui.cli.history_output import print_incident
    from gputui.core.text import timestamp
    from gputui.history.exports import incident_json
    from gputui.history.queries import HistoryQueries

    queries = HistoryQueries(options.site())
    incident = queries.incident(incident_id)
    events = queries.kernel_lines(incident)
    if options.json:
        lines = [
            {"at": timestamp(event.at), "text": event.message.text, "omitted": event.omitted}
            for event in events
        ]
        say_json(incident_json(incident) | {"kernel_lines": lines})
    else:
        print_incident(incident, events)


@history.command()
@click.argument("serial")
@shared_options
@pass_options
def part(options: Options, serial: str) -> None:
    """Show where a part has been, and whether it or its host caused its faults."""
    from gputui.cli.history_output import print_part
    from gputui.history.exports import part_json
    from gputui.history.queries import HistoryQueries

    found = HistoryQueries(options.site()).part(serial)
    if options.json:
        say_json(part_json(found))
    else:
        print_part(found)


@history.command()
@shared_options
@pass_options
def swaps(options: Options) -> None:
    """List each time that a slot's serial changed."""
    from gputui.cli.history_output import print_swaps
    from gputui.core.text import timestamp
    from gputui.history import parts
    from gputui.history.queries import HistoryQueries

    site = options.site()
    nodes = set(site.config.fleet.nodes or ()) if options.nodes else None
    periods = HistoryQueries(site).ledger.stays
    found = parts.swaps(period for period in periods if nodes is None or period.node in nodes)
    if options.json:
        say_json({"swaps": [swap._asdict() | {"at": timestamp(swap.at)} for swap in found]})
    else:
        print_swaps(found)


for _command in history_edit.COMMANDS:
    history.add_command(_command)
history.add_command(history_warranty.warranty)
history.add_command(history_import.import_)


def _scoped(
    options: Options,
    since: str | None,
    until: str | None,
    tranche: str | None,
    batch: str | None,
    rack: str | None,
    component: str | None,
    merge_minutes: int,
) -> tuple["HistoryQueries", "Scope"]:
    from gputui.core.history_records import Scope
    from gputui.core.times import moment
    from gputui.history.filters import known
    from gputui.history.queries import HistoryQueries

    site, now = options.site(), time.time()
    nodes = frozenset(site.config.fleet.nodes or ()) if options.nodes else None
    if tranche is not None:
        tranches = {each.name: frozenset(each.nodes) for each in site.config.tranches}
        nodes = tranches[known("tranche", tranche, list(tranches))] & (nodes or tranches[tranche])
    scope = Scope(
        since=None if since is None else moment(since, now, "--since"),
        until=None if until is None else moment(until, now, "--until"),
        nodes=nodes,
        component=component and history_edit.component_named(component),
    )
    if scope.since is not None and scope.until is not None and scope.since >= scope.until:
        raise InputError("--since is not before --until. Swap them.")
    queries = HistoryQueries(site, merge_minutes * 60)
    return queries, scope.but(
        batch=batch and known("batch", batch, queries.ledger.batch.names),
        rack=rack and known("rack", rack, queries.ledger.rack.names),
    )
