"""`gputui report`: where the GPU-hours went."""

import time
from typing import TYPE_CHECKING

import click

from gputui.cli.options import Options, pass_options, shared_options
from gputui.cli.output import say, say_json
from gputui.core.errors import InputError

if TYPE_CHECKING:
    from gputui.usage.report import Report
    from gputui.usage.totals import By

_MOST_ROWS = 15


@click.command()
@click.option(
    "--since",
    metavar="TIME",
    help="From this time: a date, today, or 30d (ago). [default: 7d, or when recording began]",
)
@click.option("--until", metavar="TIME", help="Before this time. [default: now]")
@click.option(
    "--by",
    type=click.Choice(["user", "account", "node"], case_sensitive=False),
    help="What to split the hours by. [default: user and account; user in CSV and JSON]",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["md", "html", "csv"], case_sensitive=False),
    help="Print Markdown, one page of HTML with plots, or every group as CSV.",
)
@shared_options
@pass_options
def report(
    options: Options, /, since: str | None, until: str | None, by: "By | None", form: str | None
) -> None:
    """Say where the GPU-hours went: busy, allocated but idle, free, out of service or unrecorded.

    It reads what `gputui record` has stored, and connects to no node.
    """
    from gputui.cli.plan import drained_nodes
    from gputui.usage import exports
    from gputui.usage.report import period, read_report

    if form and options.json:
        raise InputError("Give --format or --json, not both.")
    if options.nodes:
        raise InputError("A report is of the whole fleet. Leave out -w, and use --by node.")
    site, now = options.site(), time.time()
    start, end = period(site.store, since, until, now)
    drained = drained_nodes(site) if site.config.plan.gpu_hours is not None else None
    found = read_report(site, start, end, now, drained)
    if options.json:
        say_json(exports.as_json(found, by or "user"))
    elif form == "csv":
        click.echo(exports.as_csv(found, by or "user").encode(), nl=False)
    elif form:
        export = exports.as_html if form == "html" else exports.as_markdown
        click.echo(export(found, by).encode(), nl=False)
    else:
        _print(found, by)


def _print(found: "Report", by: "By | None") -> None:
    from gputui.usage import wording

    say(f"{wording.title(found)}, {wording.period(found)}")
    if caveat := wording.caveat(found):
        say(caveat, tone="warning")
    say()
    for name, value, meaning in wording.headlines(found):
        say(f"{name:<13}{value:>6}  {meaning}")
    if finish := wording.finish(found):
        say(f"{'The run':<13}{finish}")
    for table in wording.tables(found, by, _MOST_ROWS):
        say()
        say(table.title)
        for line in [*wording.aligned(table), *filter(None, [table.note])]:
            say(f"  {line}")
