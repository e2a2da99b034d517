"""A report as JSON, Markdown, CSV and one page of HTML."""

import csv
import io
from collections.abc import Sequence
from datetime import UTC, datetime

from gputui.burnin.reports.markdown import escaped
from gputui.core.templating import render
from gputui.core.text import DAY_S, as_cell, timestamp
from gputui.core.usage_records import Use
from gputui.history.batch_or_site import ERROR_RATE
from gputui.usage import wording
from gputui.usage.report import Failures, Report
from gputui.usage.totals import By, Hours

_MOST_ROWS = 10
_MOST_AXIS_LABELS = 8


def as_json(report: Report, by: By) -> dict[str, object]:
    totals, projection = report.totals, report.projection
    finish_day = (
        projection.plan.last_day(projection.finish) if projection and projection.finish else None
    )
    return {
        "fleet": report.fleet or None,
        "since": timestamp(report.since),
        "until": timestamp(report.until),
        "gpu_hours": _hours_json(totals.hours),
        "availability": totals.hours.availability,
        "goodput": report.timed.goodput,
        "timed_gpu_hours": report.timed.total,
        "lost": [{"cause": c, "gpu_hours": h} for c, h in wording.lost_hours(report).items()],
        "by": by,
        "groups": [{"key": k, "gpu_hours": _hours_json(h)} for k, h in totals.groups[by].items()],
        "failures": _failures_json(report.failures),
        "failures_before": _failures_json(report.failures_before),
        "lemons": [lemon._asdict() for lemon in report.lemons],
        "lemon_error_rate": ERROR_RATE,
        "finish": projection
        and {"week": projection.finish_week, "date": finish_day and finish_day.isoformat()},
    }


def as_csv(report: Report, by: By) -> str:
    """Every group, and lastly the whole fleet, under an empty key."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([by, "total", *Hours._fields])
    for key, hours in [*report.totals.groups[by].items(), ("", report.totals.hours)]:
        writer.writerow([as_cell(key), *(f"{each:.4f}" for each in (hours.total, *hours))])
    return text.getvalue()


def as_markdown(report: Report, by: By | None) -> str:
    lines = [f"# {escaped(wording.title(report))}", "", wording.period(report), ""]
    if caveat := wording.caveat(report):
        lines += [f"**{caveat}**", ""]
    lines += [
        f"- **{name}:** {value} {meaning}" for name, value, meaning in wording.headlines(report)
    ]
    if finish := wording.finish(report):
        lines.append(f"- **The run:** {escaped(finish)}")
    for table in wording.tables(report, by, _MOST_ROWS):
        lines += ["", f"## {table.title}"]
        if table.rows:
            rule = ["---", *["--:"] * (len(table.heading) - 1)]
            rows = [table.heading, rule, *([escaped(key), *rest] for key, *rest in table.rows)]
            lines += ["", *(f"| {' | '.join(row)} |" for row in rows)]
        if table.note:
            lines += ["", table.note]
    return "\n".join(lines) + "\n"


def as_html(report: Report, by: By | None) -> str:
    edges = report.totals.edges
    kinds: list[By] = [by] if by else ["user", "account"]
    bars = [
        (start, end, [3600 * each / (end - start) for each in hours])
        for start, end, hours in zip(edges, edges[1:], report.totals.over_time, strict=False)
    ]
    return render(
        __package__,
        "report.html",
        report=report,
        wording=wording,
        uses=list(Use),
        bars=bars,
        most_gpus=max(sum(gpus) for _, _, gpus in bars),
        axis=_axis(edges),
        lost=wording.lost_hours(report),
        groups=[(wording.groups(report, k, _MOST_ROWS), report.totals.groups[k]) for k in kinds],
    )


def _axis(edges: Sequence[float]) -> list[tuple[float, str]]:
    marks, form = edges[1:-1], "%a %H:%M"
    if len(midnights := [at for at in marks if at % DAY_S == 0]) > 3:
        marks, form = midnights, "%d %b"
    every = len(marks) // _MOST_AXIS_LABELS + 1
    return [(at, datetime.fromtimestamp(at, UTC).strftime(form)) for at in marks[::every]]


def _hours_json(hours: Hours) -> dict[str, float]:
    return {"total": hours.total, **hours._asdict()}


def _failures_json(failures: Failures | None) -> dict[str, object] | None:
    return failures._asdict() if failures else None
