"""Prints each announcement in the recorder's log, and says when the database is a new one."""

import asyncio
import contextlib
import time

from gputui.actions.site import Site
from gputui.core.errors import GputuiError
from gputui.core.model import Announcement
from gputui.monitoring.event_log import EventLog
from gputui.monitoring.monitor import Monitor
from gputui.store.database import lock_file
from gputui.store.store import Store

# A row among the webhooks' states, under a name that no webhook can have.
_USED_BY_AUTO = "/auto"
_NEW_DATABASE = (
    "automation is starting on a new database. The one before was deleted or replaced, so its "
    "audit log, pauses and recoveries are forgotten, and so is a tripped breaker"
)


class ActLog:
    def __init__(self, site: Site, log: EventLog, began_at: float) -> None:
        self._site = site
        self._log = log
        self._began_at = began_at
        self._last_id: int | None = None

    async def run(self, monitor: Monitor) -> None:
        """Until it is cancelled."""
        while True:
            with contextlib.suppress(GputuiError, OSError):  # `store-failing` reports that
                last_id, acts = await asyncio.to_thread(self._read)
                self._last_id = max(acts, default=last_id)
                for act in acts.values():
                    self._log.note_act(act)
            await monitor.next_tick()

    def _read(self) -> tuple[int, dict[int, Announcement]]:
        store, last_id = self._site.store, self._last_id
        if last_id is None:
            last_id = store.announcements.last_id_before(self._began_at)
            if self._site.config.auto.mode != "off":
                _announce_new_database(store)
        return last_id, store.announcements.after(last_id)


def _announce_new_database(store: Store) -> None:
    """Automation leaves a row in the database and a file beside it. A lone file shows a loss."""
    if store.alerts.load(_USED_BY_AUTO)[0]:
        return
    marker = lock_file(store.path, "auto-used")
    was_used = marker.stat().st_size > 0
    if store.alerts.swap(_USED_BY_AUTO, 0, b"{}") and was_used:
        store.announcements.add(Announcement(time.time(), "", "new-database", _NEW_DATABASE, True))
    marker.write_text("Automation has used the database beside this file.\n")
