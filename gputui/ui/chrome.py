"""The top of every screen: the fleet's counts, the tabs and the fleet's notices."""

import functools
import time

from gputui.core.model import Finding, Severity, State
from gputui.core.text import UNKNOWN, counted
from gputui.monitoring import fleet_status
from gputui.monitoring.forecast import Forecast
from gputui.monitoring.monitor import Monitor
from gputui.ui.widgets import bars
from gputui.ui.widgets.lines import Line, clipped, joined, spread, width_of

_WARNINGS_SHOWN = 2
#: The screens, as `sections.SECTIONS` names them, each with its tab's label. Keys count from 1.
SECTION_LABELS = {
    "fleet": "Fleet",
    "jobs": "Jobs",
    "runs": "Burn-in",
    "history": "History",
    "timeline": "Timeline",
    "capacity": "Capacity",
    "report": "Report",
}
# In less, the last tab gives way to automation's mode and the run's finish.
_ALL_TABS_WIDTH = 100


def header(monitor: Monitor, forecast: Forecast, width: int) -> Line:
    tally = fleet_status.tally(monitor.nodes, monitor.window)
    labels = [monitor.site.config.fleet.name, "read-only" if monitor.site.read_only else None]
    title: Line = [(" gputui ", "accent bold")]
    if monitor.mirrored:
        labels.append("attached" if monitor.is_all_mirrored else "partly attached")
    title += [
        span
        for label in labels
        if label
        for span in ((f" {label} ", "accent bold reverse"), (" ", ""))
    ]

    def counts(form: str) -> Line:
        return [
            (form.format(sign=fleet_status.SYMBOLS[state], n=count, state=state), f"{state} bold")
            for state in State
            if (count := tally.states[state])
        ]

    nodes: Line = [(f" {counted(len(monitor.nodes), 'node')}", "muted")]
    gpus: Line = [(f"{tally.gpus_answering:,}/{tally.gpus:,} GPUs ", "muted")]
    choices = (
        title + nodes + counts("  {sign} {n:,} {state}"),
        title + counts(" {n:,} {state} "),
        title + counts(" {sign} {n:,} "),
    )
    right = gpus + _finish(forecast)
    left = next((line for line in choices if width_of(line + gpus) < width), choices[-1])
    return spread(left, right if width_of(left + right) < width else gpus, width)


def header_lines(monitor: Monitor, forecast: Forecast, section: str, width: int) -> list[Line]:
    """The counts, then the tabs. The run's finish goes in the first line that has room for it."""
    counts, finish = header(monitor, forecast, width), _finish(forecast)
    left = [(" ", ""), *(span for _, tab in _section_tabs(section, width) for span in tab)]
    finish = [] if counts[-1] in finish else finish
    long, short = _automation(monitor)
    choices = (long + finish, short + finish, short)
    right = next((line for line in choices if width_of(left + line) < width), [])
    return [counts, spread(left, right, width)]


def _automation(monitor: Monitor) -> tuple[Line, Line]:
    """In full, and for a narrow screen."""
    state = monitor.automation
    mode = state.mode or monitor.site.config.auto.mode
    if state.trip:
        long, short, ink = "auto: breaker tripped", "auto: tripped", "critical bold"
    elif mode == "off":
        return [], []
    elif state.mode is None:
        long, short, ink = f"auto: {mode}, but no recorder runs", "no recorder", "warning"
    else:
        long, short, ink = f"auto: {mode}", f"auto: {mode}", "accent"
    return [(f" {long} ", ink)], [(f"{short} ", ink)]


def section_at(x: int, chosen: str, width: int) -> str | None:
    """The section whose tab is in column `x`."""
    start = 1
    for name, tab in _section_tabs(chosen, width):
        if start <= x < (start := start + width_of(tab)):
            return name
    return None


@functools.lru_cache(maxsize=12)
def _section_tabs(chosen: str, width: int) -> list[tuple[str, Line]]:
    """On a very narrow screen only the chosen tab keeps its label."""
    labels = dict(SECTION_LABELS)
    if width < _ALL_TABS_WIDTH and chosen != "report":
        del labels["report"]
    labelled = width > sum(len(label) + 4 for label in labels.values())
    return [
        (name, bars.screen_tab(key, label * (labelled or name == chosen), chosen=name == chosen))
        for key, (name, label) in enumerate(labels.items(), 1)
    ]


def _finish(forecast: Forecast) -> Line:
    if not forecast.planned:
        return []
    if (projection := forecast.projection) is None:
        return [(f" finish {UNKNOWN} ", "muted")]
    if projection.finish_week is None:
        return [(" no finish ", "critical bold")]
    return [(" finish ", "muted"), (f"wk {projection.finish_week:,} ", "text bold")]


def notices(monitor: Monitor, width: int) -> list[Line]:
    def in_brief(notice: Finding) -> str:
        ack = monitor.ack_of_notice(notice)
        return notice.summary + (f" ({fleet_status.ack_in_brief(ack, time.time())})" if ack else "")

    found = monitor.notices
    warnings = [
        n for n in found if n.severity is not Severity.INFO and not monitor.ack_of_notice(n)
    ]
    lines: list[Line] = [
        [(f" {fleet_status.SYMBOLS[n.severity]} {n.summary}. ", n.severity), (n.action, "muted")]
        for n in warnings[:_WARNINGS_SHOWN]
    ]
    others = [
        (in_brief(notice), "muted") for notice in found if notice not in warnings[:_WARNINGS_SHOWN]
    ]
    if others:
        lines.append([(" · ", "muted"), *joined(others)])
    return [clipped(line, width) for line in lines]


# Released names.
tabs, key_name, key_bar = bars.tabs, bars.key_name, bars.key_bar
