"""Jobs, most wasteful first, above the details of the one under the cursor."""

from typing import TYPE_CHECKING, ClassVar, cast

import numpy as np
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical

from gputui.core.text import counted, number
from gputui.diagnosis.jobs import drain_advice
from gputui.diagnosis.jobs.model import JobReport, Trace
from gputui.diagnosis.node import Node
from gputui.monitoring import fleet_status
from gputui.monitoring.monitor import Monitor
from gputui.ui.base_screen import BaseScreen
from gputui.ui.fleet.screen import SomeNodesScreen
from gputui.ui.jobs import lines as job_lines
from gputui.ui.jobs import rank_map
from gputui.ui.jobs.table import JobListing, JobsTable
from gputui.ui.node.screen import NodeScreen
from gputui.ui.node.timing_panels import TimingPanels
from gputui.ui.node_actions.drain_dialogs import Case
from gputui.ui.widgets import bars, chart
from gputui.ui.widgets.canvas import Canvas
from gputui.ui.widgets.lines import Line, spread
from gputui.ui.widgets.table import FilterBox, Moved, Opened

if TYPE_CHECKING:
    from gputui.ui.app import GputuiApp

PANES = ("Verdict", "Step", "Live", "Ranks")
# From this size on, all panes show at once.
_ROOMY_WIDTH, _ROOMY_HEIGHT = 120, 40
_TABLE_SHARE = 0.27
_LEAST_CHART_HEIGHT = 3


class JobsScreen(BaseScreen):
    SECTION = "jobs"
    AUTO_FOCUS = "JobsTable"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "open", tooltip="Open the node to blame, or else the job's nodes"),
        Binding("tab,right,l", "pane(1)", "pane", tooltip="Next pane: verdict, step, live, ranks"),
        Binding("shift+tab,left,h", "pane(-1)", show=False),
        Binding("d", "drain", "drain", tooltip="Drain the node to blame"),
        Binding("Q", "requeue", show=False, tooltip="Requeue the job"),
        Binding("slash", "filter", "filter", tooltip="Filter by word or host; !word excludes"),
        Binding("W", "why", "why", tooltip="Say why the job ended, and whether to resubmit it"),
        Binding("L", "ended", "ended", tooltip="List the jobs that have ended"),
        Binding("K", "stacks", "stacks", tooltip="Dump the job's stacks, and show the odd rank"),
        Binding("escape", "back", "back", tooltip="Clear the filter, then back to the fleet"),
    ]

    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor)
        self._listing = JobListing(monitor)
        self._table = JobsTable(self._listing)
        self._filter = FilterBox(self._table, "name, id, user, state, verdict or node", self.redraw)
        self._pane = PANES[0]
        self._tabs = Canvas(self._draw_tabs, id="tabs")
        self._empty = Canvas(self._draw_empty, id="no-jobs", title="Jobs")
        self._verdict = Canvas(self._draw_verdict, id="job-verdict")
        self._step = Canvas(self._draw_step, id="step")
        self._timings = TimingPanels(monitor)
        self._ranks = Canvas(
            self._draw_ranks, id="ranks", title="Ranks: time each is busy per step"
        )
        self._verdict_and_step = Horizontal(self._verdict, self._step, id="judgement")
        self._panes = Vertical(self._verdict_and_step, self._timings, self._ranks, id="panes")
        #: A large job's map is slow to draw, and its report changes less often than the screen.
        self._mapped: tuple[JobReport, int, int, list[Line]] | None = None

    def compose(self) -> ComposeResult:
        yield from self.top()
        yield from (self._empty, self._table, self._tabs, self._panes, self._filter)
        yield self.bottom()

    def redraw(self) -> None:
        self._listing.arrange()
        self._lay_out()
        self._show_current_job()
        super().redraw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        can_act = not self.monitor.site.read_only
        offered = {"drain": can_act, "requeue": can_act, "pane": not self._roomy}
        return offered.get(action, True)

    def on_resize(self) -> None:
        self.redraw()

    @on(Moved)
    def _follow_cursor(self) -> None:
        self._show_current_job()
        for canvas in self._panes.query(Canvas):
            canvas.redraw()

    @on(Opened)
    def action_open(self) -> None:
        if not self.is_active or (report := self._listing.hold()) is None:
            return
        monitor, place = self.monitor, report.place_to_look
        if place and (node := self._culprit_node(report)):
            self.app.push_screen(NodeScreen(monitor, node, place[1]))
        else:
            nodes = [monitor.by_name[name] for name in report.nodes if name in monitor.by_name]
            self.app.push_screen(SomeNodesScreen(monitor, nodes, f"job {report.key.label}"))

    def action_drain(self) -> None:
        actions = cast("GputuiApp", self.app).actions
        if actions is None or not self.is_active or (report := self._listing.hold()) is None:
            return
        if node := self._culprit_node(report):
            actions.drain(
                [node],
                self.redraw,
                Case(drain_advice.drain_reason(report), drain_advice.drain_doubt(report)),
            )
        else:
            why = f"No node is to blame for job {report.key.label}. {report.verdict.action}"
            self.notify(why, title="Nothing to drain", severity="warning", timeout=10, markup=False)

    def action_requeue(self) -> None:
        actions = cast("GputuiApp", self.app).actions
        if actions is None or not self.is_active or (report := self._listing.hold()) is None:
            return
        nodes = [self.monitor.by_name[n] for n in report.nodes if n in self.monitor.by_name]
        # Anyone may write a job's id into their timings, so its owner must match too.
        key = report.key.id, report.key.user
        if job := next((j for node in nodes for j in node.jobs if (j.id, j.user) == key), None):
            actions.requeue_jobs([job], self.redraw)
        else:
            self.notify("The scheduler does not list this job as running.", severity="warning")

    def action_why(self) -> None:
        from gputui.ui.jobs.answer_screen import why_screen

        if not self.is_active or (report := self._listing.hold()) is None:
            return
        if report.key.id:
            self.app.push_screen(why_screen(self.monitor, report.key.id))
        else:
            self.notify("This job has no id. Give its log to `gputui explain`.", severity="warning")

    def action_ended(self) -> None:
        from gputui.ui.jobs.ended_screen import EndedJobsScreen

        if self.is_active:
            self.app.push_screen(EndedJobsScreen(self.monitor))

    def action_stacks(self) -> None:
        from gputui.ui.jobs.answer_screen import stacks_screen

        if not self.is_active or (report := self._listing.hold()) is None:
            return
        if report.key.scheduler_id:
            self.app.push_screen(stacks_screen(self.monitor, report))
        else:
            text = "No scheduler started this job, so its nodes cannot tell its processes."
            self.notify(text, title="Nothing to dump", severity="warning")

    def action_pane(self, step: int) -> None:
        self._pane = PANES[(PANES.index(self._pane) + step) % len(PANES)]
        self.redraw()

    def action_filter(self) -> None:
        if self.monitor.jobs.reports:
            self._filter.open()

    def action_back(self) -> None:
        if self._filter.in_use:
            self._filter.drop()
        else:
            self.app.pop_screen()

    @property
    def _roomy(self) -> bool:
        width, height = self.app.size
        return width >= _ROOMY_WIDTH and height >= _ROOMY_HEIGHT

    def _culprit_node(self, report: JobReport) -> Node | None:
        place = report.place_to_look
        return self.monitor.by_name.get(place[0]) if place else None

    def _lay_out(self) -> None:
        jobs = len(self.monitor.jobs.reports)
        self._empty.display = not jobs
        self._tabs.display = self._panes.display = bool(jobs)
        # With no rows the table stays, since it has the focus.
        self._table.styles.height = 1 + min(jobs, max(1, int(self.app.size.height * _TABLE_SHARE)))
        panes = (self._verdict, self._step, self._timings, self._ranks)
        for name, pane in zip(PANES, panes, strict=True):
            pane.display = self._roomy or name == self._pane
        self._verdict_and_step.display = self._verdict.display or self._step.display

    def _show_current_job(self) -> None:
        report = self._listing.current
        self._verdict.retitle(report.key.label if report else "")
        stopped = report is not None and (report.hang or report.ended_at)
        self._step.retitle(f"Where the step {'went' if stopped else 'goes'}")
        self._timings.show_job(report)

    def _draw_tabs(self, width: int, height: int) -> list[Line]:
        listing, reports = self._listing, self.monitor.jobs.reports
        total = counted(len(reports), "job")
        if query := listing.query.text:
            tally = (f"   “{query}”: {len(listing.rows)} of {total}", "accent")
        else:
            lost = sum(report.gpu_hours_lost_per_day or 0 for report in reports)
            waste = f", {number(lost)} GPU-hours lost a day" * (lost >= 1)
            tally = (f"   {total}{waste}", "muted")
        if self._roomy:
            return [[tally]]
        return [spread([(" ", ""), *bars.tabs(PANES, self._pane)], [tally], width - 1)]

    def _draw_empty(self, width: int, height: int) -> list[Line]:
        return job_lines.how_to_time("No job is running on these nodes.", width)

    def _draw_verdict(self, width: int, height: int) -> list[Line]:
        if (report := self._listing.current) is None:
            return []
        node = self._culprit_node(report)
        drainable = node is not None and fleet_status.can_be_drained(node)
        offer = (
            drainable and not drain_advice.drain_doubt(report) and not self.monitor.site.read_only
        )
        return job_lines.verdict(report, width, height, offer_drain=offer)

    def _draw_step(self, width: int, height: int) -> list[Line]:
        if (report := self._listing.current) is None:
            return []
        lines = job_lines.step(report, width)
        if report.step_s and (room := height - len(lines)) >= _LEAST_CHART_HEIGHT:
            series = self._step_series(report, report.step_s)
            lines += chart.draw(series, width, room, ink="accent", shade_band=self.app.no_color)
        return lines

    def _step_series(self, report: JobReport, step_s: float) -> chart.Series:
        """Its band is the step time that the job had before."""
        jobs, baseline = self.monitor.jobs, report.baseline
        unit, scale = ("ms", 1000) if step_s < 30 else ("s", 1)
        steps = jobs.job_trace(report.key)[:, Trace.STEP_S] * scale
        before = np.full_like(steps, baseline.step_s * scale if baseline else np.nan)
        name = f"step, {unit}" + (f"; the band is {baseline.when}" if baseline else "")
        span = 4 * 10 ** np.floor(np.log10(max(10, step_s * scale)) - 1)
        return chart.Series(name, steps, before, before, jobs.trace_interval_s, float(span))

    def _draw_ranks(self, width: int, height: int) -> list[Line]:
        if (report := self._listing.current) is None:
            return []
        mapped = self._mapped
        if mapped is None or mapped[0] is not report or mapped[1:3] != (width, height):
            mapped = self._mapped = report, width, height, rank_map.draw(report, width, height)
        return mapped[3]
