"""Runs beside a monitor, and sends its alerts to every webhook."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from gputui.core.errors import explained
from gputui.core.text import counted
from gputui.monitoring.alerts.channel import Channel
from gputui.monitoring.alerts.scanner import AlertScanner, AlertSnapshot
from gputui.monitoring.event_log import EventLog
from gputui.monitoring.monitor import Monitor

_BETWEEN_SCANS_S = 1.5


class Notifier:
    def __init__(self, monitor: Monitor, channels: Sequence[Channel], log: EventLog) -> None:
        self._channels = channels
        self._monitor = monitor
        self._log = log

    async def run(self) -> None:
        """Until it is cancelled. A post that is under way is finished and noted first."""
        scanner = AlertScanner(self._monitor, time.time())
        # A thread each, so that a receiver that hangs holds up neither the store nor the others.
        threads = ThreadPoolExecutor(len(self._channels), "webhook")
        serving: dict[Channel, asyncio.Task[None]] = {}
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    await self._monitor.next_tick()
                    snapshot = self._scan(scanner)
                    for channel in self._channels:
                        if snapshot and (channel not in serving or serving[channel].done()):
                            serving[channel] = tasks.create_task(
                                self._serve(channel, snapshot, threads)
                            )
                    await asyncio.sleep(_BETWEEN_SCANS_S)
        finally:
            await asyncio.to_thread(threads.shutdown)

    def _scan(self, scanner: AlertScanner) -> AlertSnapshot | None:
        try:
            snapshot, failure = scanner.scan(time.time()), ""
        except Exception as error:  # not even a bug may end the recording
            snapshot, failure = None, explained(error)
        self._log.note_part("the alerts", failure)
        return snapshot

    async def _serve(
        self, channel: Channel, snapshot: AlertSnapshot, threads: ThreadPoolExecutor
    ) -> None:
        part = f"webhook {channel.webhook.name}"
        try:
            tried = await asyncio.get_running_loop().run_in_executor(
                threads, channel.serve, snapshot
            )
        except Exception as error:  # one webhook's bug must not stop the others
            self._log.note_part(part, explained(error))
            return
        if tried is None:  # with nothing to send, it has not shown that it works
            return
        self._log.note_part(part)
        message, failure = tried
        if failure is not None:
            then = (
                "It will not be tried again."
                if failure.final
                else "Only what still fires will be tried again."
            )
            then = "It will be tried again." if channel.state.failed_tries else then
            if message.acts and not failure.bad_message:
                then = "It will be tried again."
            self._log.note("not-sent", f"{part}: {failure.cause} {then}")
        elif message.firing or message.resolved or message.acts:
            firing, resolved = len(message.firing), len(message.resolved)
            acts = f", {counted(len(message.acts), 'act')}" if message.acts else ""
            self._log.note("sent", f"{part}: {firing:,} firing, {resolved:,} recovered{acts}")
