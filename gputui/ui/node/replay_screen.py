"""A node's panels as they were, with keys to move through time. It reads the store alone."""

import asyncio
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, VerticalScroll

from gputui.actions.site import Site
from gputui.core.errors import GputuiError
from gputui.core.history_records import Fault
from gputui.diagnosis.node import Node
from gputui.diagnosis.window import Window
from gputui.monitoring.playback import Playback, ReplayMoment
from gputui.store.frames.frames import HOUR_S, MINUTE_S, Frame, Resolution, Span
from gputui.ui.base_screen import KeyedScreen
from gputui.ui.node import panels, replay_lines
from gputui.ui.node.panels import CHARTS, Charted
from gputui.ui.widgets import chart
from gputui.ui.widgets.canvas import Canvas
from gputui.ui.widgets.lines import Line

_FRAMES_A_SECOND = 5
_BAR_REACH_CELLS = 200

#: From the time in view to the next, or to None if there is nowhere to go.
Move = Callable[[Playback, float], float | None]


class _View(NamedTuple):
    scene: ReplayMoment
    trail: Sequence[Frame] = ()
    spans: Mapping[Resolution, Sequence[Span]] = dict.fromkeys(Resolution, ())
    faults: Sequence[Fault] = ()
    cell_s: int = replay_lines.CELL_S[Resolution.MINUTE]


def _pair(keys: str, action: str, label: str, shown_as: str, tooltip: str) -> list[Binding]:
    """The keys for back and for forward."""
    back, forward = keys.split()
    return [
        Binding(
            forward, action.format(1), label, key_display=shown_as, tooltip=tooltip, priority=True
        ),
        Binding(back, action.format(-1), show=False, priority=True),
    ]


class ReplayScreen(KeyedScreen):
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "back", "back", tooltip="Back"),
        *_pair("left,h right,l", "step({})", "step", "←→", "One frame back or forward"),
        *_pair(
            "comma full_stop", f"skip({{}}, {MINUTE_S})", "min", ",.", "One minute back or forward"
        ),
        *_pair(
            "less_than_sign greater_than_sign",
            f"skip({{}}, {HOUR_S})",
            "hour",
            "<>",
            "One hour back or forward",
        ),
        *_pair(
            "left_square_bracket right_square_bracket",
            "fault({})",
            "fault",
            "[]",
            "This node's previous or next fault",
        ),
        Binding("p,space", "play", "play", tooltip="Play or pause"),
        *_pair("shift+tab,G tab,g", "gpu({})", "GPU", "tab", "Chart the next GPU"),
        Binding("z", "zoom", "zoom", tooltip="Zoom: show minutes or single samples"),
        *_pair("home end", "edge({})", "ends", "home end", "The first or the last frame"),
        *_pair("up,k down,j", "scroll({})", "scroll", "↑↓", "Scroll"),
    ]

    def __init__(self, site: Site, node: str, at: float) -> None:
        super().__init__()
        self._site = site
        self._playback: Playback | None = None
        self._view = _View(ReplayMoment(at, None, Node(node, 0), Window(1), [], [], []))
        self._turn = asyncio.Lock()
        self._playing = False
        self.gpu = 0
        self._charts = {
            charted: Canvas(
                functools.partial(self._draw_chart, charted), id=charted.metric.name.lower()
            )
            for charted in CHARTS
        }

    @property
    def scene(self) -> ReplayMoment:
        return self._view.scene

    def compose(self) -> ComposeResult:
        fleet = self._site.config.fleet.name
        yield Canvas(
            lambda width, _: [replay_lines.header(self.scene, fleet, self._playing, width)],
            id="header",
            paper="bar",
        )
        yield Canvas(self._draw_bar, id="time-bar")
        yield Canvas(lambda width, _: [replay_lines.title(self.scene, width)], id="title")
        with VerticalScroll():
            yield self._panel("Findings", "findings", replay_lines.verdict, in_gaps=True)
            yield self._panel(
                "GPUs", "gpus", lambda s, w: panels.gpu_table(s.node, s.window, self.gpu, w)
            )
            yield Container(*self._charts.values(), id="charts")
            with Container(id="details"):
                yield self._panel("Kernel events", "events", replay_lines.event_lines, in_gaps=True)
                yield self._panel("Jobs", "jobs", replay_lines.job_lines)
                yield self._panel(
                    "Host", "host", lambda s, w: panels.host_lines(s.node, s.window, w)
                )
        yield self.bottom()

    async def on_mount(self) -> None:
        self.set_interval(1 / _FRAMES_A_SECOND, self._play_on)
        await self._go(Playback.landing, "", to_suspect=True)

    def on_resize(self, event: events.Resize) -> None:
        self.set_class(event.size.width < 132, "-narrow")

    def redraw(self) -> None:
        self.query_one("#charts").display = self.scene.frame is not None
        for usual, canvas in self._charts.items():
            charted = panels.chart_for(self.scene.node, usual)
            series = replay_lines.series(self._view.trail, self.gpu, charted)
            canvas.retitle(panels.chart_title(charted, series))
            canvas.border_subtitle = replay_lines.extremes(self.scene.frame, self.gpu, charted)
        super().redraw()

    def action_back(self) -> None:
        if len(self.app.screen_stack) > 1:
            self.app.pop_screen()
        else:
            self.app.exit(0)

    def action_step(self, way: int) -> None:
        self._move(lambda playback, at: playback.step(at, way), _nothing("is recorded", way))

    def action_skip(self, way: int, seconds: int) -> None:
        self._move(lambda _, at: max(0.0, min(at + way * seconds, max(at, time.time()))))

    def action_fault(self, way: int) -> None:
        self._move(
            lambda playback, at: playback.next_fault(at, way),
            _nothing("failed on this node", way),
            to_suspect=True,
        )

    def action_edge(self, way: int) -> None:
        self._move(lambda playback, _: playback.edge(way), "Nothing is recorded of this node.")

    def action_zoom(self) -> None:
        def zoom(playback: Playback, at: float) -> float:
            zoomed_out = playback.finest is Resolution.MINUTE
            playback.finest = Resolution.SAMPLE if zoomed_out else Resolution.MINUTE
            return at

        self._move(zoom)

    def action_play(self) -> None:
        self._playing = not self._playing
        self.redraw()

    def action_gpu(self, step: int) -> None:
        self.gpu = (self.gpu + step) % max(1, len(self.scene.node.gpus))
        self.redraw()

    def action_scroll(self, way: int) -> None:
        self.query_one(VerticalScroll).scroll_relative(y=3 * way, animate=False)

    def _play_on(self) -> None:
        if self._playing and self.is_active and not self._turn.locked():
            self.action_step(1)

    def _move(self, move: Move, otherwise: str = "", *, to_suspect: bool = False) -> None:
        self.run_worker(self._go(move, otherwise, to_suspect=to_suspect), group="replay")

    async def _go(self, move: Move, otherwise: str, *, to_suspect: bool) -> None:
        async with self._turn:
            try:
                view = await asyncio.to_thread(self._read, move)
            except GputuiError as error:
                view, otherwise = None, str(error)
            if view is None:
                self._playing = False
                self.app.clear_notifications()
                self.notify(otherwise, markup=False)
            else:
                self._view = view
                suspects = [f.gpu for f in view.scene.node.findings if f.gpu is not None]
                self.gpu = suspects[0] if to_suspect and suspects else self.gpu
            self.redraw()

    def _read(self, move: Move) -> _View | None:
        self._playback = playback = self._playback or Playback(
            self._site.store, self.scene.node.name
        )
        if (at := move(playback, self.scene.at)) is None:
            return None
        scene = playback.scene(at)
        cell_s = replay_lines.CELL_S[scene.frame.resolution] if scene.frame else self._view.cell_s
        spans = playback.spans(at - _BAR_REACH_CELLS * cell_s, at + _BAR_REACH_CELLS * cell_s)
        trail = playback.trail(scene.frame) if scene.frame else []
        return _View(scene, trail, spans, playback.faults, cell_s)

    def _panel(
        self,
        title: str,
        name: str,
        draw: Callable[[ReplayMoment, int], list[Line]],
        in_gaps: bool = False,
    ) -> Canvas:
        def lines(width: int, height: int) -> list[Line]:
            shown = in_gaps or self.scene.frame is not None
            return draw(self.scene, width) if shown else replay_lines.NOT_RECORDED

        return Canvas(lines, id=name, title=title)

    def _draw_bar(self, width: int, height: int) -> list[Line]:
        view = self._view
        return replay_lines.time_bar(view.scene.at, view.spans, view.faults, view.cell_s, width)

    def _draw_chart(self, charted: Charted, width: int, height: int) -> list[Line]:
        shown = panels.chart_for(self.scene.node, charted)
        series = replay_lines.series(self._view.trail, self.gpu, shown)
        return chart.draw(series, width, height, ink="accent", shade_band=self.app.no_color)


def _nothing(what: str, way: int) -> str:
    return f"Nothing {what} {'after' if way > 0 else 'before'} this."
