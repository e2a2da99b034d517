"""A recorder's endpoint and webhooks."""

import asyncio
import functools
import time

from gputui.actions.site import Site
from gputui.monitoring.alerts import webhook_client
from gputui.monitoring.alerts.act_log import ActLog
from gputui.monitoring.alerts.channel import Channel
from gputui.monitoring.alerts.endpoint import Endpoint
from gputui.monitoring.alerts.metrics import Scrape
from gputui.monitoring.alerts.notifier import Notifier
from gputui.monitoring.event_log import EventLog
from gputui.monitoring.forecast import Forecast
from gputui.monitoring.monitor import Monitor


class AlertSinks:
    def __init__(self, site: Site, listen: str | None, log: EventLog) -> None:
        for webhook in site.config.webhooks:
            webhook_client.check_secrets(webhook)  # so a mistake shows before the first alert
        self._site = site
        self._log = log
        self._began_at = time.time()
        self._act_log = ActLog(site, log, self._began_at)
        self._endpoint = None if listen is None else Endpoint(listen)
        if self._endpoint:
            log.note("listening", self._endpoint.url)

    @functools.cached_property
    def _channels(self) -> list[Channel]:
        config = self._site.config
        return [
            Channel(each, self._site.store, config.fleet.name, self._began_at)
            for each in config.webhooks
        ]

    async def run(self, monitor: Monitor, forecast: Forecast) -> None:
        """Until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._act_log.run(monitor))
            if self._channels:
                tasks.create_task(Notifier(monitor, self._channels, self._log).run())
            if self._endpoint:
                scrape = functools.partial(Scrape, monitor, forecast, self._channels)
                tasks.create_task(self._endpoint.run(scrape))

    def close(self) -> None:
        if self._endpoint:
            self._endpoint.server_close()


# Released names.
Outlets = AlertSinks
