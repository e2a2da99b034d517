"""A report in words and tables, which the command, the screen and the files all show."""

from typing import NamedTuple

from gputui.core import hostlist
from gputui.core.text import DAY_S, UNKNOWN, counted, duration, minute
from gputui.core.usage_records import Use
from gputui.history.batch_or_site import ERROR_RATE
from gputui.planner import wording as plan_wording
from gputui.usage.report import LEMON_DAYS, Failures, Report
from gputui.usage.totals import By, Hours

_MOST_CAUSES = 8
#: Among fewer, a lemon could hardly show, so they do not show that there is none.
_LEAST_JOBS = 30


class Table(NamedTuple):
    """The first column is text, and the others are figures."""

    title: str
    heading: list[str]
    rows: list[list[str]]
    note: str = ""


class Headline(NamedTuple):
    name: str
    value: str
    meaning: str


def title(report: Report) -> str:
    return f"GPU use: {report.fleet}" if report.fleet else "GPU use"


def period(report: Report) -> str:
    return f"{minute(report.since)} to {minute(report.until)} UTC"


def amount(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 or not hours else f"{hours:.2f}"


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.1%}"


def caveat(report: Report) -> str:
    """Empty if nearly all of the period was recorded."""
    hours = report.totals.hours
    if not hours.recorded:
        return "Nothing was recorded in this period. `gputui record` counts GPU-hours as it runs."
    if (share := hours.unrecorded / hours.total) < 0.02:
        return ""
    return f"{percent(share)} of the period is unrecorded. The figures are of the rest."


def headlines(report: Report) -> list[Headline]:
    hours, timed = report.totals.hours, report.timed
    busy = hours.busy / hours.recorded if hours.recorded else None
    goodput = f"of {amount(timed.total)} timed GPU-hours had no stall"
    return [
        Headline("Availability", percent(hours.availability), "of recorded hours were in service"),
        Headline("Busy", percent(busy), "of recorded hours did work"),
        Headline("Waste", percent(hours.idle_share), "of allocated hours were idle"),
        Headline("Goodput", percent(timed.goodput), goodput if timed.total else "no job was timed"),
    ]


def uses(report: Report) -> Table:
    hours = report.totals.hours
    parts = [*((use.label, hours[use]) for use in Use), ("total", hours.total)]
    rows = [[name, amount(each), _share(each, hours.total)] for name, each in parts]
    return Table("Where the GPU-hours went", ["Use", "GPU-hours", "Share"], rows)


def lost_hours(report: Report) -> dict[str, float]:
    """The largest first."""
    timed, causes = report.timed, report.totals.out_of_service_by_cause
    lost = {f"out of service: {cause}": hours for cause, hours in causes.items()} | {
        Use.ALLOCATED_IDLE.label: report.totals.hours.allocated_idle,
        "stall: waiting for data": timed.dataloader,
        "stall: copying to the GPU": timed.pcie,
        "stall: saving checkpoints": timed.checkpoint,
    }
    return dict(sorted((each for each in lost.items() if each[1]), key=lambda each: -each[1]))


def losses(report: Report) -> Table:
    lost, total = list(lost_hours(report).items()), report.totals.hours.total
    if len(lost) > _MOST_CAUSES + 1:
        others = lost[_MOST_CAUSES:]
        lost[_MOST_CAUSES:] = [(f"{len(others)} other causes", sum(each for _, each in others))]
    rows = [[cause, amount(hours), _share(hours, total)] for cause, hours in lost]
    note = "A long stall also reads as idle, so these may overlap." * bool(report.timed.total)
    return Table("Hours lost, by cause", ["Cause", "GPU-hours", "Share"], rows, note)


def groups(report: Report, by: By, most: int | None = None) -> Table:
    found = list(report.totals.groups[by].items())
    if by == "node":
        found.sort(key=lambda group: -group[1].out_of_service - group[1].allocated_idle)
        heading = ["Node", "Busy", "Idle", "Free", "Out", "Unrecorded"]
        rows = [[name, *map(amount, hours)] for name, hours in found[:most]]
    else:
        heading = [by.title(), "Allocated", "Busy", "Idle", "Waste"]
        rows = [[name, *_use_and_waste(hours)] for name, hours in found[:most]]
    left_out = len(found) - len(rows)
    note = f"{left_out:,} more are in `gputui report --by {by} --format csv`." * bool(left_out)
    return Table(f"GPU-hours by {by}", heading, rows, note)


def failures(report: Report) -> Table:
    both = (report.failures, report.failures_before)
    rows = [
        ["incidents", *("unrecorded" if each is None else f"{each.incidents:,}" for each in both)],
        ["repairs finished", *(UNKNOWN if each is None else f"{each.repairs:,}" for each in both)],
        ["median time to repair", *map(_repair_time, both)],
    ]
    note, began_at = "", report.recording_began_at
    if began_at and 2 * report.since - report.until < began_at < report.since:
        note = f"Recording began partway through the period before, at {minute(began_at)} UTC."
    return Table("Failures", ["", "This period", "The one before"], rows, note)


def lemons(report: Report) -> Table:
    rows = [
        [each.node, f"{each.jobs:,}", f"{each.died:,}", f"{each.expected:,.1f}"]
        for each in report.lemons
    ]
    days = max(LEMON_DAYS, round((report.until - report.since) / DAY_S))
    jobs = f"{counted(report.jobs_ended, 'job')} that ended in {days} days with no fault on record"
    note = f"No node stands out among the {jobs}."
    if report.jobs_ended < _LEAST_JOBS:
        note = f"Not enough data yet: {jobs}, and it takes at least {_LEAST_JOBS}."
    if not report.jobs_ended:
        note = f"Not known: there is no record of how any job ended in {days} days."
    if rows:
        nodes = hostlist.compress(sorted(each.node for each in report.lemons))
        note = (
            f"More jobs died there than the share of work explains, among {jobs}. "
            f"A fleet with no lemon has one named at most {ERROR_RATE:.0%} of the time. "
            f"Test with `gputui burnin start '{nodes}'`."
        )
    return Table("Lemon nodes", ["Node", "Jobs", "Died", "Expected"], rows, note)


def finish(report: Report) -> str:
    """Empty if the config plans no run."""
    if (projection := report.projection) is None:
        return ""
    return f"{plan_wording.headline(projection)} {plan_wording.against_promise(projection)}"


def tables(report: Report, by: By | None, most: int) -> list[Table]:
    """With no `by`, both users and accounts."""
    kinds: list[By] = [by] if by else ["user", "account"]
    grouped = [groups(report, each, most) for each in kinds]
    found = [uses(report), losses(report), *grouped, failures(report), lemons(report)]
    return [table for table in found if table.rows or table.note]


def _share(hours: float, total: float) -> str:
    return percent(hours / total if total else None)


def _use_and_waste(hours: Hours) -> list[str]:
    parts = (hours.total, hours.busy, hours.allocated_idle)
    return [*map(amount, parts), percent(hours.idle_share)]


def _repair_time(found: Failures | None) -> str:
    return duration(found.median_repair_s) if found and found.median_repair_s else UNKNOWN


def aligned(table: Table) -> list[str]:
    """Its heading and its rows, as plain lines."""
    rows = [table.heading, *table.rows] if table.rows else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in rows
    ]
