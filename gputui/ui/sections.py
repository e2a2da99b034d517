"""The screens behind the tabs. Each is loaded on first use, to keep the first paint early."""

from collections.abc import Callable
from typing import NamedTuple

from textual.binding import Binding

from gputui.monitoring.monitor import Monitor
from gputui.ui.base_screen import BaseScreen


class Section(NamedTuple):
    key: str
    tooltip: str
    #: None for the fleet, which lies beneath all others.
    screen: Callable[[Monitor], BaseScreen] | None


def _jobs(monitor: Monitor) -> BaseScreen:
    from gputui.ui.jobs.screen import JobsScreen

    return JobsScreen(monitor)


def _runs(monitor: Monitor) -> BaseScreen:
    from gputui.ui.burnin.screen import BurninScreen

    return BurninScreen(monitor)


def _history(monitor: Monitor) -> BaseScreen:
    from gputui.ui.history.screen import HistoryScreen

    return HistoryScreen(monitor)


def _timeline(monitor: Monitor) -> BaseScreen:
    from gputui.ui.timeline.screen import TimelineScreen

    return TimelineScreen(monitor)


def _capacity(monitor: Monitor) -> BaseScreen:
    from gputui.ui.capacity.screen import CapacityScreen

    return CapacityScreen(monitor)


def _report(monitor: Monitor) -> BaseScreen:
    from gputui.ui.report.screen import ReportScreen

    return ReportScreen(monitor)


SECTIONS = {
    "fleet": Section("1", "Fleet: every node, worst first", None),
    "jobs": Section("2", "Jobs: what slows each, and whether a node is to blame", _jobs),
    "runs": Section("3", "Burn-in: test new or repaired nodes", _runs),
    "history": Section("4", "History: what has failed, and what is to blame", _history),
    "timeline": Section("5", "Timeline: when the run will finish, and why", _timeline),
    "capacity": Section("6", "Capacity: pools, checkpoints and contracts", _capacity),
    "report": Section("7", "Report: where the GPU-hours went", _report),
}


def section_bindings(*shown: str) -> list[Binding]:
    """The keys of the named sections, for the key bar. With no name, all of them, unshown."""
    return [
        Binding(section.key, f"app.go('{name}')", name, bool(shown), tooltip=section.tooltip)
        for name, section in SECTIONS.items()
        if name in shown or not shown
    ]
