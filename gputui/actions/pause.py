"""Pause and unpause: every gputui lets go of a node's GPUs, so that they can be reset."""

import asyncio
import time
from collections.abc import Sequence

from gputui.actions import audit
from gputui.actions.action import Action, HowTo, Note, Preview, named
from gputui.actions.drain_policy import (
    checked_reason,
)
from gputui.actions.site import Site, operator_name
from gputui.core import model
from gputui.core.model import Outcome, Result


class Pause(Action):
    verb = "pause"

    def __init__(self, site: Site, nodes: Sequence[str], reason: str = "") -> None:
        super().__init__(site, nodes)
        self._reason = reason and checked_reason(reason)

    def preview(self, how_to: HowTo) -> Preview:
        text = (
            "Every operator's gputui lets go of the GPUs there, so that they can be "
            "reset. Until someone resumes it, nobody sees those GPUs. Jobs are not touched."
        )
        return Preview([[Note(text)]], self.nodes)

    async def apply(self) -> list[Result]:
        pause = model.Pause(operator_name(), time.time(), self._reason)
        return await asyncio.to_thread(_set_pause, self.site, self.nodes, pause)


class Unpause(Action):
    verb = "resume"

    def question(self, nodes: Sequence[str]) -> str:
        return f"Resume watching {named(nodes)}?"

    def preview(self, how_to: HowTo) -> Preview:
        text = "Every operator's gputui reads the GPUs there again, which blocks a GPU reset."
        return Preview([[Note(text)]], self.nodes)

    async def apply(self) -> list[Result]:
        return await asyncio.to_thread(_set_pause, self.site, self.nodes, None)


def _set_pause(site: Site, names: Sequence[str], pause: model.Pause | None) -> list[Result]:
    done = Outcome.PAUSED if pause else Outcome.UNPAUSED
    before = site.store.operator_state().pauses
    if pause:  # a person's pause replaces a reset's, which would be lifted under them
        before = {name: each for name, each in before.items() if not each.is_for_reset}
    changing = {name for name in names if (name in before) != bool(pause)}
    results = [
        Result(name, done)
        if name in changing
        else Result(name, Outcome.UNCHANGED, "already paused" if pause else "not paused")
        for name in names
    ]
    action, reason = ("pause", pause.reason) if pause else ("unpause", "")
    entries = audit.entries(action, results, reason)
    site.store.set_pause(sorted(changing), pause, entries)
    return results
