"""The monitor with no screen, for months: it retries outages, and follows fleet changes."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from gputui.actions.site import Site
from gputui.core import hostlist
from gputui.core.errors import GputuiError, InputError
from gputui.core.text import counted
from gputui.monitoring import watchdog
from gputui.monitoring.event_log import EventLog
from gputui.monitoring.forecast import Forecast
from gputui.monitoring.monitor import Monitor
from gputui.monitoring.sharing.server import share
from gputui.store.database import UnavailableError

#: It runs beside a monitor until it is cancelled.
Companion = Callable[[Monitor, Forecast], Coroutine[Any, Any, None]]
Hosts = Mapping[str, str]

_RETRY_S = (1, 2, 5, 10, 30)


async def keep_recording(site: Site, log: EventLog, companions: Sequence[Companion] = ()) -> None:
    """Until it is cancelled."""
    monitor = await _start_monitor(site, log)
    forecast = Forecast(monitor)

    def note_fleet(joined: Sequence[str] = (), left: Sequence[str] = ()) -> None:
        for event, names in (("joined", joined), ("left", left)):
            if names:
                log.note(event, hostlist.compress(sorted(names)))
        log.note("recording", f"{counted(len(monitor.nodes), 'node')} into {site.database_path}")

    note_fleet()
    monitor.fleet_listeners.append(note_fleet)
    monitor.change_listeners.append(log.note_changes)
    forecast.listeners.append(lambda: log.note_part("the forecast", forecast.error))
    async with asyncio.TaskGroup() as tasks:
        for work in (monitor.run(), forecast.run(), watchdog.report_each_tick(monitor)):
            tasks.create_task(work)
        tasks.create_task(share(monitor, log))
        for companion in companions:
            tasks.create_task(companion(monitor, forecast))


async def _start_monitor(site: Site, log: EventLog) -> Monitor:
    """An outage is tried again. A mistake in the config is not."""
    reported, delays = "", iter(_RETRY_S)
    hosts: Hosts = {}
    while True:
        watchdog.report_alive()  # a restart would not end the outage
        try:
            hosts = hosts or await site.hosts()
            await asyncio.to_thread(lambda: site.store)  # it may wait long for a lock
            return Monitor(site, hosts, unattended=True, tracker=log.tracker, follow_fleet=True)
        except GputuiError as error:
            if isinstance(error, InputError) and not isinstance(error, UnavailableError):
                raise
            if reported != str(error):
                log.note("waiting", reported := str(error))
        await asyncio.sleep(next(delays, _RETRY_S[-1]))
