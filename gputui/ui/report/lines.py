"""A report as lines: its headlines, its use over time, and its tables."""

import itertools

from gputui.core.text import clean, minute
from gputui.core.usage_records import Use
from gputui.ui.widgets import stacked_bar
from gputui.ui.widgets.lines import Line, fit, merged, padded, spread, wrapped
from gputui.usage import wording
from gputui.usage.report import Report
from gputui.usage.totals import By

#: In the order of `Use`. The signs tell the uses apart without colour.
_LOOKS = (("█", "ok"), ("▒", "warning"), ("░", "accent"), ("×", "critical"), ("╌", "faint"))
_MOST_ROWS = 10
_TWO_COLUMNS_FROM, _GAP = 130, 6


def report_lines(report: Report, by: By, width: int, plot_height: int) -> list[Line]:
    lines = [*_summary(report, width), [], *_over_time(report, width, plot_height)]
    tables = wording.tables(report, by, _MOST_ROWS)
    if width < _TWO_COLUMNS_FROM:
        return lines + [line for table in tables for line in _table(table, width)]
    half = (width - _GAP) // 2
    left, right = (
        [line for table in column for line in _table(table, half)]
        for column in (tables[: len(tables) // 2], tables[len(tables) // 2 :])
    )
    pairs = itertools.zip_longest(left, right, fillvalue=Line())
    return lines + [padded(one, half + _GAP) + other for one, other in pairs]


def _summary(report: Report, width: int) -> list[Line]:
    caveat = wording.caveat(report)
    lines = wrapped(caveat, "warning", width) if caveat else []
    for name, value, meaning in wording.headlines(report):
        lines.append([(f"{name:<13}", ""), (f"{value:>6}  ", "text bold"), (meaning, "muted")])
    if finish := wording.finish(report):
        lines += wrapped(finish, "", width, (f"{'The run':<13}", ""))
    return lines


def _over_time(report: Report, width: int, height: int) -> list[Line]:
    """Each column is split by its shares, with the busy hours at the bottom."""
    if not report.totals.hours.total:
        return []
    edges, bars = report.totals.edges, report.totals.over_time
    columns = []
    for x in range(width):
        at = report.since + (x + 0.5) / width * (report.until - report.since)
        cells = stacked_bar.widths(bars[sum(edge <= at for edge in edges[1:-1])], height)
        looks = [look for look, count in zip(_LOOKS, cells, strict=True) for _ in range(count)]
        columns.append(looks or [(" ", "")] * height)
    key: Line = []
    for use, (sign, ink) in zip(Use, _LOOKS, strict=True):
        key += [(f"{sign} ", ink), (f"{use.label}  ", "muted")]
    return [
        *(merged(column[y] for column in columns) for y in reversed(range(height))),
        spread(
            [(minute(report.since), "muted")], [(f"{minute(report.until)} UTC", "muted")], width
        ),
        key,
    ]


def _table(table: wording.Table, width: int) -> list[Line]:
    lines: list[Line] = [[], [(table.title, "accent bold")]]
    rows = [table.heading, *table.rows] if table.rows else []
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)][1:]
    for number, (first, *figures) in enumerate(rows):
        text = fit(clean(first), width - sum(widths)) + "".join(map(str.rjust, figures, widths))
        lines.append([(text, "text" if number else "muted bold")])
    return lines + (wrapped(table.note, "muted", width) if table.note else [])
