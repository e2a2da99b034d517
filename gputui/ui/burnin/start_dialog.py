"""Before a run starts: choose the suite or the check, and see its nodes, steps and pre-flight."""

import asyncio
from collections.abc import Callable, Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widget import Widget

from gputui.burnin.control import Proposal, RunControl
from gputui.burnin.readiness import Answers, described
from gputui.burnin.suites import Suite, estimate
from gputui.core.errors import GputuiError
from gputui.core.text import clean
from gputui.ui.node_actions.drain_dialogs import named
from gputui.ui.widgets.canvas import Canvas
from gputui.ui.widgets.dialogs import Dialog, Paragraph
from gputui.ui.widgets.lines import Line, width_of

_GAP: Paragraph = ("", "")


class StartDialog(Dialog[Proposal]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right,l,tab", "choose(1)", priority=True),
        Binding("left,h,shift+tab", "choose(-1)", priority=True),
    ]

    def __init__(
        self,
        title: str,
        acceptance: RunControl,
        target: str,
        names: Sequence[str],
        load: Callable[[str], Suite],
        *,
        hold: bool,
    ) -> None:
        super().__init__(title, "start")
        self._control, self._target, self._hold = acceptance, target, hold
        self._names, self._load = names, load
        self._chosen = 0
        self._proposal: Proposal | None = None
        self._error = ""
        self._asked = False
        self._answers: Answers | None = None
        self._preflight: list[Paragraph] = []

    def choosers(self) -> Sequence[Widget]:
        return [Canvas(self._draw_names, id="names")]

    def keys(self) -> list[tuple[str, str]]:
        yes, no = super().keys()
        return [yes, ("←→", "another suite" if self._hold else "another check"), no]

    def on_mount(self) -> None:
        self.action_choose(0)

    def paragraphs(self) -> Sequence[Paragraph]:
        if (proposal := self._proposal) is None:
            return [_GAP, (self._error, "critical") if self._error else ("Planning…", "muted")]
        steps = " · ".join(f"{step.name} {estimate(step.expected_s)}" for step in proposal.steps)
        return [
            (clean(proposal.suite.description), "muted"),
            _GAP,
            (f"Takes about {proposal.takes}", "text bold"),
            (f"On {named(proposal.nodes)}", ""),
            _GAP,
            *self._preflight,
            *[_GAP] * (len(proposal.steps) > 1),
            *[(f"Steps: {clean(steps, len(steps))}", "")] * (len(proposal.steps) > 1),
            *[_GAP] * bool(proposal.notes),
            *((clean(note), "warning") for note in proposal.notes),
        ]

    def action_choose(self, step: int) -> None:
        self._chosen = (self._chosen + step) % len(self._names)
        self._proposal, self._error = None, ""
        self.redraw()
        self.run_worker(self._propose(self._chosen))

    def action_confirm(self) -> None:
        if self._proposal:
            self.close(self._proposal)
        else:
            self.redraw("That cannot start." if self._error else "Wait for the plan, then press y.")

    async def _propose(self, chosen: int) -> None:
        proposal, refusal = None, ""
        try:
            suite = await asyncio.to_thread(self._load, self._names[chosen])
            proposal = await self._control.propose(self._target, suite, hold=self._hold)
        except GputuiError as error:
            refusal = str(error)
        if chosen == self._chosen:  # or `y` would start a suite that is no longer the one shown
            self._proposal, self._error = proposal, refusal
            self._show_preflight()
        if proposal and not self._asked:
            self._asked = True
            self._answers = await self._control.ask_nodes(proposal, for_any_suite=True)
            self._show_preflight()

    def _show_preflight(self) -> None:
        self._preflight = [("Pre-flight: asking the nodes what they have…", "muted")]
        if self._proposal and self._answers is not None:
            problems = self._control.problems(self._proposal, self._answers)
            self._preflight = [
                (clean(line), "critical" if stops else "")
                for line, stops in described(self._proposal.suite, problems)
            ]
        self.redraw()

    def _draw_names(self, width: int, height: int) -> list[Line]:
        lines: list[Line] = [[]]
        for place, name in enumerate(map(clean, self._names)):
            if width_of(lines[-1]) + len(name) + 2 > width:
                lines.append([])
            chosen = place == self._chosen
            lines[-1].append((f"[{name}]", "accent bold reverse") if chosen else (f" {name} ", ""))
        return lines
