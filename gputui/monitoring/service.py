"""The monitor with no screen, for months: it retries outages, and follows fleet changes."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from gputui.actions.site import Site
from gputui.core import hostlist
from gputui.core.errors import GputuiError, InputError
from gputui.core.text import counted
from gputui.diagnosis.rules.notices import STORE_FAILING
from gputui.monitoring import watchdog
from gputui.monitoring.event_log import EventLog
from gputui.monitoring.forecast import Forecast
from gputui.monitoring.monitor import Monitor
from gputui.store.database import UnavailableError

#: It runs beside a monitor until it is cancelled. When the fleet changes, it gets a new monitor.
Companion = Callable[[Monitor, Forecast], Coroutine[Any, Any, None]]
Hosts = Mapping[str, str]

_RETRY_S = (1, 2, 5, 10, 30)
_LIST_NODES_EVERY_S = 60


async def keep_recording(site: Site, log: EventLog, companions: Sequence[Companion] = ()) -> None:
    """Until it is cancelled."""
    hosts: Hosts = {}
    while True:
        hosts = await _record(await _start_monitor(site, hosts, log), log, companions)


async def _start_monitor(site: Site, hosts: Hosts, log: EventLog) -> Monitor:
    """An outage is tried again. A mistake in the config is not."""
    reported, delays = "", iter(_RETRY_S)
    while True:
        watchdog.report_alive()  # a restart would not end the outage
        try:
            hosts = hosts or await site.hosts()
            await asyncio.to_thread(lambda: site.store)  # it may wait long for a lock
            return Monitor(site, hosts, unattended=True, tracker=log.tracker)
        except GputuiError as error:
            if isinstance(error, InputError) and not isinstance(error, UnavailableError):
                raise
            if reported != str(error):
                log.note("waiting", reported := str(error))
        await asyncio.sleep(next(delays, _RETRY_S[-1]))


async def _record(monitor: Monitor, log: EventLog, companions: Sequence[Companion]) -> Hosts:
    """Until the fleet changes. It returns the new fleet."""
    site, forecast = monitor.site, Forecast(monitor)
    log.note("recording", f"{counted(len(monitor.nodes), 'node')} into {site.database_path}")
    log.start_over(monitor.hosts, time.time())
    monitor.change_listeners.append(log.note_changes)
    forecast.listeners.append(lambda: log.note_part("the forecast", forecast.error))
    async with monitor.running(), asyncio.TaskGroup() as tasks:
        beside = [forecast.run(), *(companion(monitor, forecast) for companion in companions)]
        beside.append(watchdog.report_each_tick(monitor))
        running = [tasks.create_task(each) for each in beside]
        hosts = await _next_fleet(monitor)
        for task in running:
            task.cancel()
    for event, names in (
        ("joined", hosts.keys() - monitor.hosts.keys()),
        ("left", monitor.hosts.keys() - hosts.keys()),
    ):
        if names:
            log.note(event, hostlist.compress(sorted(names)))
    return hosts


async def _next_fleet(monitor: Monitor) -> Hosts:
    while True:
        await asyncio.sleep(_LIST_NODES_EVERY_S)
        try:
            listed = await monitor.site.hosts()
        except GputuiError:
            continue  # the monitor has a notice of its own for that
        has_unsaved_data = any(notice.rule == STORE_FAILING.id for notice in monitor.notices)
        if listed != monitor.hosts and not has_unsaved_data:
            return listed
