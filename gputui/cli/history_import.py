"""`gputui history import`: a site's failure log, inventory or saved kernel log."""

from typing import TYPE_CHECKING, Any

import click

from gputui.cli import completion, history_edit
from gputui.cli.options import Options, encoding_option, pass_options, shared_options
from gputui.cli.output import aligned, say, say_json, warn
from gputui.core.errors import InputError
from gputui.core.text import UNKNOWN, clean, counted, timestamp

if TYPE_CHECKING:
    from gputui.core.history_records import NewFault, ServicePeriod
    from gputui.history.importing.importer import Report
    from gputui.history.importing.table_reader import Hints

_FAULT_FIELDS = (
    "started_at",
    "ended_at",
    "node",
    "component",
    "serial",
    "batch",
    "rack",
    "summary",
)
_TITLES = {"started_at": "start", "ended_at": "end", "summary": "detail"}


@click.command("import")
@click.argument("file", shell_complete=completion.files)
@click.option("--dry-run", is_flag=True, help="Show what would be imported, and change nothing.")
@click.option(
    "--map",
    "maps",
    metavar="COLUMN=HEADER",
    multiple=True,
    help="Read a column from this header, as node=Asset. HEADER may be a number, as #3, or none.",
)
@click.option("--component", metavar="NAME", help="The component that failed, in every row.")
@click.option("--day-first", is_flag=True, help="05/10/2026 is 5 October.")
@click.option("--month-first", is_flag=True, help="05/10/2026 is 10 May.")
@click.option("--year-first", is_flag=True, help="26/10/05 is 5 October 2026.")
@click.option(
    "--timezone",
    metavar="ZONE",
    default="UTC",
    show_default=True,
    help="For times with no zone, such as Europe/Paris or +02:00.",
)
@click.option(
    "--kind",
    type=click.Choice(["failures", "inventory"], case_sensitive=False),
    help="What the table is. [default: by its columns]",
)
@click.option(
    "--sheet", metavar="NAME", help="Which sheet of a workbook, or list of a JSON object."
)
@click.option("--node", metavar="NAME", help="The node that a kernel log came from.")
@click.option(
    "--year",
    type=click.IntRange(1970, 2199),
    metavar="YEAR",
    help="The year of a syslog's first line. [default: from when the file was saved]",
)
@encoding_option
@shared_options
@pass_options
def import_(options: Options, /, file: str, dry_run: bool, **flags: Any) -> None:
    """Import a failure log, an inventory, Slurm's history or a saved kernel log.

    FILE is CSV, TSV, XLSX, JSON or a log, gzipped or not; - is stdin. All of it goes in or none,
    and importing it again adds nothing.

    \b
    A failure log has time, node, component, and may have end, serial, batch, rack, detail.
    An inventory has start, serial or node, and may have end, batch, rack, slot, model,
    part_number, delivered, warranty_end.
    The output of `sacctmgr show event`, `sacct` and `journalctl -o json` is read as it is.
    """
    from gputui.history.importing.importer import import_file

    hints = _hints(**flags)
    report = import_file(options.site(), file, hints, dry_run)
    for line in report.reading.lines():
        warn(line)
    if options.json:
        say_json(_document(report))
    else:
        _print(report)


def _hints(
    maps: tuple[str, ...],
    day_first: bool,
    month_first: bool,
    year_first: bool,
    timezone: str,
    component: str | None,
    **rest: Any,
) -> "Hints":
    from gputui.core.tables.dates import Order, zone_named
    from gputui.history.importing.table_reader import Hints, mapping_of

    if day_first and month_first:
        raise InputError("Give --day-first or --month-first, not both.")
    if year_first and (day_first or month_first):
        raise InputError("Give --year-first alone, without --day-first or --month-first.")
    order: Order | None = "day-first" if day_first else "month-first" if month_first else None
    if (zone := zone_named(timezone)) is None:
        raise InputError(
            f"--timezone is {clean(timezone, 40)!r}, which is not a time zone. "
            "Write it as Europe/Paris."
        )
    return Hints(
        mapped=mapping_of(maps),
        order="year-first" if year_first else order,
        component=None if component is None else history_edit.component_named(component),
        zone=zone,
        **rest,
    )


def _document(report: "Report") -> dict[str, Any]:
    return (
        vars(report)
        | report.reading.as_json()
        | {
            "first_at": timestamp(report.first_at) if report.rows else None,
            "last_at": timestamp(report.last_at) if report.rows else None,
            "preview": [_fields(record) for record in report.preview],
        }
    )


def _fields(record: "NewFault | ServicePeriod") -> dict[str, str | None]:
    values = record._asdict()
    names = _FAULT_FIELDS if "component" in values else [name for name in values if name != "seen"]
    return {
        name: timestamp(value) if isinstance(value := values[name], float) else value or None
        for name in names
    }


def _print(report: "Report") -> None:
    noun = "inventory row" if report.kind == "inventory" else "fault"
    rest = (
        (report.known, "on record already"),
        (report.updated, "of them updated"),
        (report.repeated, "the same as an earlier row, and left out"),
    )
    say(
        f"{'Would add' if report.dry_run else 'Added'} {counted(report.added, noun)}"
        + "".join(f"; {count:,} {fate}" for count, fate in rest if count)
        + "."
    )
    if report.rows:
        say(f"  They start from {timestamp(report.first_at)} to {timestamp(report.last_at)}.")
    if report.dry_run:
        _print_preview([_fields(record) for record in report.preview])
        say("Nothing was changed. Run it without --dry-run to import it.")


def _print_preview(records: list[dict[str, str | None]]) -> None:
    if not records:
        return
    names = [name for name in records[0] if any(record[name] for record in records)]
    titles = [_TITLES.get(name, name).removesuffix("_at").upper() for name in names]
    rows = [[clean(record[name] or UNKNOWN, 40) for name in names] for record in records]
    for line in ["", *aligned([titles, *rows]), ""]:
        say(line)
