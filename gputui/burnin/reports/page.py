"""The report as one HTML page with no scripts and no links, to print and sign."""

from collections.abc import Sequence
from typing import NamedTuple

from gputui.burnin.reports import run_summary, svg
from gputui.burnin.reports.contents import contents
from gputui.burnin.reports.curves import Plot, plots
from gputui.burnin.reports.distributions import Distribution
from gputui.burnin.reports.order import DECISIONS, NO_ORDER, SIGNED_FIELDS, Order
from gputui.core import hostlist, templating
from gputui.core.check_results import RunRecord
from gputui.core.text import counted, figure

_OUTLIERS_NAMED = 5
# What fits across a printed page. A table with more columns is set in smaller type.
_PAGE_CHARACTERS, _MORE_A_COLUMN = 60, 7
# The short columns of a table leave some room to the others.
_SHORT_CELL_SLACK = 2
_TONES = {
    start: verdict for verdict, sign in run_summary.SIGNS.items() for start in (sign, f"{sign} ")
}


class _Figure(NamedTuple):
    title: str
    note: str
    picture: str
    alarms: Sequence[str] = ()


def render(record: RunRecord, order: Order = NO_ORDER) -> str:
    body = contents(record)
    figures = [
        *((m.step, _Figure("pair bandwidth", m.summary, svg.heat_map(m))) for m in body.matrices),
        *((plot.step, _plot(plot)) for plot in plots(record.results)),
        *((spread.step, _histogram(spread)) for spread in body.distributions if spread.varies),
    ]
    page = templating.render(
        __package__,
        "page.html",
        title=run_summary.title(record),
        run_id=record.run.id,
        simulated=record.run.fleet == run_summary.DEMO_FLEET,
        caveats=run_summary.caveats(record),
        groups=run_summary.groups(record),
        facts=run_summary.facts(record),
        order=order,
        body=body,
        decisions=DECISIONS,
        signed_fields=SIGNED_FIELDS,
        signs=run_summary.SIGNS,
        rows_of=_rows,
        figures=figures,
        suite_lines=run_summary.printable_lines(record.run.suite_text).splitlines(),
    )
    return str(page)


def _rows(table: run_summary.Table) -> list[list[tuple[str, str]]]:
    """Each cell with its CSS classes. A cell may wrap only if its row could not fit otherwise."""
    widths = [max(map(len, column)) for column in zip(*table.rows, strict=True)]
    room = _PAGE_CHARACTERS + _MORE_A_COLUMN * len(widths)
    longest = room if sum(widths) <= room else room // len(widths) + _SHORT_CELL_SLACK
    return [
        [
            (cell, f"{'long ' * (len(cell) > longest)}{_TONES.get(cell[:2], '')}".strip())
            for cell in row
        ]
        for row in table.rows
    ]


def _plot(plot: Plot) -> _Figure:
    note = f"{len(plot.failed) + len(plot.others)} of {counted(len(plot.lines), 'node')}"
    alarms = [f"dashed: {hostlist.compress(plot.failed)}, which failed"] if plot.failed else []
    return _Figure(plot.name, note, svg.curves(plot), alarms)


def _histogram(spread: Distribution) -> _Figure:
    alarms = [f"▼ {reading.label}" for reading in spread.outliers[:_OUTLIERS_NAMED]]
    if more := len(spread.outliers) - len(alarms):
        alarms.append(f"and {more:,} more")
    note = f"median {figure(spread.median)} · {counted(len(spread.values), 'reading')}"
    device = f" on {spread.device}" if spread.device else ""
    return _Figure(spread.metric, note + device, svg.histogram(spread), alarms)
