"""The training run's projected finish, kept up to date beside a monitor."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from gputui.core.errors import explained
from gputui.core.model import SchedulerNode
from gputui.core.plan_records import PlanRecord
from gputui.monitoring.monitor import Monitor

if TYPE_CHECKING:
    from gputui.planner.projection import Projection

_READ_EVERY_S = 60
# A read goes through every GPU's record, so a larger fleet's are further apart.
_NODES_A_MINUTE = 1000


class Forecast:
    """It reads the store now and then, and when the monitor finds that something was changed."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.planned = monitor.site.config.plan.gpu_hours is not None
        #: None with no plan, until it is first read, and while there is an `error`.
        self.projection: Projection | None = None
        self.error = ""
        #: Called when either has changed.
        self.listeners: list[Callable[[], None]] = []
        self._due = asyncio.Event()
        self._plan_record = PlanRecord()
        self._read_again_at = 0.0
        self._revision = monitor.revision
        self._drained: frozenset[str] | None = None
        self._listed: list[SchedulerNode] = []

    outlook = property(  # its released name
        lambda self: self.projection, lambda self, value: setattr(self, "projection", value)
    )

    async def run(self) -> None:
        """Until it is cancelled, if there is a plan."""
        if not self.planned:
            return
        self._monitor.listeners.append(self._on_monitor_change)
        try:
            self._on_monitor_change()
            while True:
                self._due.clear()
                await self._update()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._due.wait(), self._read_again_at - time.monotonic())
        finally:
            self._monitor.listeners.remove(self._on_monitor_change)

    def refresh(self) -> None:
        self._read_again_at = 0.0
        self._due.set()

    def _on_monitor_change(self) -> None:
        monitor = self._monitor
        if monitor.revision != self._revision:
            self._revision = monitor.revision
            self.refresh()
        listed = [node.scheduled for node in monitor.nodes if node.scheduled]
        if listed == self._listed:  # by identity, which is quick
            return
        self._listed = listed
        drained = frozenset(node.name for node in listed if not node.in_service) if listed else None
        if drained != self._drained:
            self._drained = drained
            self._due.set()

    async def _update(self) -> None:
        if read := bool(self.error) or time.monotonic() >= self._read_again_at:
            minutes = max(1, len(self._monitor.nodes) // _NODES_A_MINUTE)
            self._read_again_at = time.monotonic() + minutes * _READ_EVERY_S
        try:
            self.projection, self.error = await asyncio.to_thread(self._project, read), ""
        except Exception as error:  # not even a bug may end the monitor beside it
            self.projection, self.error = None, explained(error)
        for listener in self.listeners:
            listener()

    def _project(self, read: bool) -> "Projection":
        # Here, so that the first paint does not wait for them.
        from gputui.planner import stored_plan
        from gputui.planner.assembly import assemble
        from gputui.planner.projection import Projection

        site, now = self._monitor.site, time.time()
        if read:
            self._plan_record = stored_plan.read_plan_record(site, now)
        return Projection(assemble(site.config, self._plan_record, self._drained, now))
