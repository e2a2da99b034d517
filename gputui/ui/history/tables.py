"""The history's tables: for each, a heading and how to draw a row in a given width."""

from collections.abc import Callable, Mapping, Sequence

from gputui.core import hostlist
from gputui.core.history_records import Incident
from gputui.core.text import UNKNOWN, clean, figure, minute
from gputui.history import sufficiency, wording
from gputui.history.analysis import Analysis
from gputui.history.batch_or_site import Suspect
from gputui.history.groups import Calendar, Group
from gputui.history.merging import SharedEvent
from gputui.ui.history import plots
from gputui.ui.widgets.lines import Column, Line, Span, width_of

Sheet = tuple[Line, Callable[[Group], Line]]

_TRENDS: dict[str, Span] = {
    "rising": ("↑ rising", "warning bold"),
    "falling": ("↓ falling", "ok"),
    "steady": ("  steady", "muted"),
}
_TREND = Column("  TREND", 9)
_LONGEST_NAME = 22
_LEAST_SPARKLINE = 8


def components(rows: Sequence[Group], review: Analysis, width: int) -> Sheet:
    rate = _sized(
        f"PER 1,000 {review.unit.upper()}-DAYS", [wording.interval(row.rate) for row in rows]
    )
    return _with_sparkline(
        [_names("COMPONENT", rows), _counts(rows), rate, _TREND],
        lambda row: [
            (row.key, "text"),
            _count(row),
            (wording.interval(row.rate), "muted"),
            _trend(row),
        ],
        review.calendar,
        width,
    )


def nodes(rows: Sequence[Group], review: Analysis, width: int) -> Sheet:
    usual = {offender.node: figure(offender.expected) for offender in review.offenders}
    return _with_sparkline(
        [_names("  NODE", rows, 2), _counts(rows), Column("EXPECTED", 8, right=True)],
        lambda row: [_flagged(row, row.key in usual), _count(row), (usual.get(row.key, ""), "")],
        review.calendar,
        width,
    )


def batches(rows: Sequence[Group], review: Analysis, width: int) -> Sheet:
    suspects = {suspect.name: suspect for suspect in review.blame.batches}
    ratios = {name: wording.times(suspect.against_rest) for name, suspect in suspects.items()}
    return _with_sparkline(
        [_names("  BATCH", rows, 2), _counts(rows), _sized("VS THE REST", [*ratios.values()])],
        lambda row: [
            _flagged(row, _blamed(row, suspects)),
            _count(row),
            (ratios.get(row.key, UNKNOWN), "warning" if _blamed(row, suspects) else "muted"),
        ],
        review.calendar,
        width,
    )


def racks(rows: Sequence[Group], review: Analysis, width: int) -> tuple[Sheet, str]:
    """The heat map, and its legend."""
    suspects = {suspect.name: suspect for suspect in review.blame.racks}
    columns = [_names("  RACK", rows, 2), _counts(rows), Column("VS REST", 7, right=True)]
    heading = _heading(columns)
    timeline = plots.Timeline(review.calendar, width - width_of(heading))
    peak = max((max(timeline.pool(row.over_time)) for row in rows), default=0)

    def draw(row: Group) -> Line:
        blamed = _blamed(row, suspects)
        ratio = suspects[row.key].against_rest if row.key in suspects else None
        times = f"{ratio.value:.1f}×" if ratio and ratio.low is not None else UNKNOWN
        cells = [_flagged(row, blamed), _count(row), (times, "warning" if blamed else "muted")]
        return [*_row(columns, cells), *plots.heat(row.over_time, timeline, peak)]

    unit = plots.heat_unit(peak)
    legend = f"incidents in {timeline.step}" + f"; 1 stands for {unit:,}" * (unit > 1)
    return ([*heading, (timeline.axis(), "muted")], draw), legend


def parts(rows: Sequence[Group], calendar: Calendar, width: int) -> Sheet:
    columns = [
        _sized("SERIAL", [clean(row.key) for row in rows], width // 2),
        _counts(rows),
        _sized("DAYS", [_days(row) for row in rows])._replace(right=True),
    ]
    return _with_sparkline(
        columns,
        lambda row: [(clean(row.key), "text"), _count(row), (_days(row), "muted")],
        calendar,
        width,
    )


def shared(width: int) -> tuple[Line, Callable[[SharedEvent], Line]]:
    columns = [Column("UTC", 16), Column("HIT", 3, right=True), Column("PART", 10)]
    columns.append(Column("NODES", max(5, width - width_of(_heading(columns)) - 2)))
    return _heading(columns), lambda event: _row(
        columns,
        [
            (minute(event.started_at), "text"),
            (str(len(event.nodes)), "text bold"),
            (event.component, "text"),
            (clean(hostlist.compress(event.nodes)), "muted"),
        ],
    )


def incidents(rows: Sequence[Incident], width: int) -> tuple[Line, Callable[[Incident], Line]]:
    cells: list[tuple[str, int, Callable[[Incident], Span]]] = [
        ("UTC", 0, lambda each: (minute(each.started_at), "muted")),
        (
            "LASTED",
            0,
            lambda each: (wording.lasted(each), "critical bold" if each.open else "muted"),
        ),
        ("NODE", 0, lambda each: (clean(each.lead.node), "text bold")),
        ("PART", 0, lambda each: (each.lead.component, "accent")),
        ("SERIAL", 100, lambda each: (clean(each.lead.serial) or UNKNOWN, "muted")),
        ("BATCH", 115, lambda each: (clean(each.batch) or UNKNOWN, "muted")),
        ("RACK", 115, lambda each: (clean(each.rack) or UNKNOWN, "muted")),
    ]
    shown = [(title, cell) for title, least_width, cell in cells if width >= least_width]
    columns = [_sized(title, [cell(row)[0] for row in rows]) for title, cell in shown]

    def draw(incident: Incident) -> Line:
        more, noted = len(incident.faults) - 1, any(fault.notes for fault in incident.faults)
        return [
            *_row(columns, [cell(incident) for _, cell in shown]),
            ("* " * noted, "gold"),
            (clean(incident.lead.summary), "text"),
            (f"  +{more:,} more" if more else "", "muted"),
        ]

    return [*_heading(columns), ("WHAT", "muted bold")], draw


def _with_sparkline(
    columns: list[Column], cells: Callable[[Group], list[Span]], calendar: Calendar, width: int
) -> Sheet:
    heading = _heading(columns)
    room = width - width_of(heading)
    if room < _LEAST_SPARKLINE:
        return heading, lambda row: _row(columns, cells(row))
    timeline = plots.Timeline(calendar, room)

    def draw(row: Group) -> Line:
        ink = "warning" if row.trend == "rising" and _TREND in columns else "load"
        return [*_row(columns, cells(row)), *plots.sparkline(row.over_time, timeline, ink)]

    return [*heading, (timeline.axis(), "muted")], draw


def _heading(columns: Sequence[Column]) -> Line:
    return [column.cell(column.title, "muted bold") for column in columns]


def _row(columns: Sequence[Column], cells: Sequence[Span]) -> Line:
    return [column.cell(*cell) for column, cell in zip(columns, cells, strict=True)]


def _sized(title: str, texts: Sequence[str], most: int = _LONGEST_NAME + 4) -> Column:
    return Column(title, min(most, max(map(len, [title, *texts]))))


def _names(title: str, rows: Sequence[Group], indent: int = 0) -> Column:
    return _sized(title, [" " * indent + row.key for row in rows], _LONGEST_NAME)


def _counts(rows: Sequence[Group]) -> Column:
    return _sized("COUNT", [_count(row)[0] for row in rows])._replace(right=True)


def _count(row: Group) -> Span:
    return f"{row.failures:,}", "text bold" if row.failures else "muted"


def _trend(row: Group) -> Span:
    """With too little data, the incidents or the days that a trend needs."""
    if row.trend:
        return _TRENDS[row.trend]
    if row.failures < sufficiency.LEAST_FOR_STEADY:
        return f"needs {sufficiency.LEAST_FOR_STEADY}".rjust(_TREND.width), "muted"
    return f"needs {sufficiency.LEAST_TREND_DAYS}d", "muted"


def _days(row: Group) -> str:
    return figure(row.exposure_days) if row.exposure_days else UNKNOWN


def _flagged(row: Group, high: bool) -> Span:
    return (f"▲ {clean(row.key)}", "warning bold") if high else (f"  {clean(row.key)}", "text")


def _blamed(row: Group, suspects: Mapping[str, Suspect]) -> bool:
    return row.key in suspects and suspects[row.key].blamed
