"""Automation's breaker: the recorder trips it, and only a person resets it."""

import asyncio
import time

from gputui.actions import audit
from gputui.actions.action import Action, HowTo, Note, Preview
from gputui.actions.site import Site, operator_name
from gputui.core.model import Outcome, Result
from gputui.recovery.announcing import announce
from gputui.store.records import FLEET
from gputui.store.store import Store


def trip(store: Store, reason: str, now: float) -> None:
    with store.audited([audit.recorded("trip", FLEET, reason)]):
        store.automation.trip(reason, now)


class ResetBreaker(Action):
    verb = "reset"

    def __init__(self, site: Site) -> None:
        super().__init__(site, [FLEET])

    def question(self, nodes: object) -> str:
        return "Reset automation's breaker?"

    def preview(self, how_to: HowTo) -> Preview:
        text = "The recorder acts on new faults again. Nodes that shared one fault are left to you."
        return Preview([[Note(text)]], self.nodes)

    async def apply(self) -> list[Result]:
        return [await asyncio.to_thread(self._reset)]

    def _reset(self) -> Result:
        store, now = self.site.store, time.time()
        if (tripped := store.automation.state(now).trip) is None:
            return Result(FLEET, Outcome.UNCHANGED, "The breaker has not tripped.")
        with store.audited([audit.recorded("auto-reset", FLEET, tripped.reason)]):
            store.automation.reset(now)
        announce(store, FLEET, "auto-reset", f"{operator_name()} reset automation's breaker")
        return Result(FLEET, Outcome.RECORDED, "The breaker is reset.")
