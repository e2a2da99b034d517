"""Keeps one node's agent running: starts it, listens, renews its lease, and starts it again."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable
from typing import Protocol

from gputui.core.hostlist import THIS_HOST
from gputui.core.model import LinkProblem
from gputui.core.text import clean
from gputui.fleet import payload, problems
from gputui.fleet.liveness import MonitorState
from gputui.fleet.messages import Event, Garbled, LinkDown, LinkUp, Reported, Start, Undecoded
from gputui.fleet.ssh import builtin
from gputui.fleet.stream import MAX_LINE_BYTES, Sample, StreamDecoder
from gputui.fleet.transport import Transport
from gputui.node.bundling import BUNDLED_AT_S
from gputui.node.wire import PAUSE, RUN, every

_LEASE_S = 60.0
_CHECK_EVERY_S = 10.0
_STALLED_AFTER_S = 18.0
_LATE_S = 3.0
_GIVE_UP_AFTER_BYTES = 8 * MAX_LINE_BYTES
_MAX_BACKOFF_S = 30.0
# sshd drops logins at random when it is busy, so these are retried before they are reported.
_QUIET_RETRIES = 2
_QUIET_FOR_S = 3.0


class Sink(Protocol):
    def event(self, event: Event) -> None: ...

    def sample(self, node: int, sample: Sample) -> None: ...

    def queue(self, node: int, samples: list[Sample], most: int) -> None:
        """Samples to pass on one a tick. Of those that wait, only the newest `most` are kept."""


def backoff_s(failures: int, jitter: Callable[[float, float], float] = random.uniform) -> float:
    ceiling_s = min(_MAX_BACKOFF_S, 0.25 * 2.0 ** min(failures, 10))
    return jitter(ceiling_s / 2, ceiling_s)


class _Session:
    """One run of the agent, from its launch to the problem that ends it."""

    def __init__(self, node: int, python: str | None, sink: Sink, defers_reports: bool) -> None:
        self._node = node
        #: How many samples the agent sends together, at its present interval.
        self.queued_ticks = 1
        self._undecoded: list[bytes] = []
        self._python = python
        self._sink = sink
        self._errors = b""
        self.decoder = StreamDecoder(self._undecoded.append if defers_reports else None)
        self.samples = 0
        self.heard_at = time.monotonic()
        self.problem: LinkProblem | None = None
        self.changed = asyncio.Event()

    def output_received(self, data: bytes) -> None:
        decoder = self.decoder
        started, garbled = decoder.started, decoder.garbled_lines
        messages = decoder.feed(data)
        if decoder.started and not started:
            noise = clean(decoder.noise.decode(errors="replace").strip(), 300)
            self._sink.event(LinkUp(self._node, noise))
            self.changed.set()
        for line in self._undecoded:
            self._sink.event(Undecoded(self._node, line))
        self._undecoded.clear()
        samples = []
        for message in messages:
            if isinstance(message, Sample):
                samples.append(message)
            else:
                self._sink.event(Reported(self._node, message))
        if samples:
            self.samples += len(samples)
            self.heard_at = time.monotonic()
            if self.queued_ticks > 1:
                self._sink.queue(self._node, samples, self.queued_ticks)
            else:
                for sample in samples:
                    self._sink.sample(self._node, sample)
        if decoder.garbled_lines > garbled:
            self._sink.event(Garbled(self._node, decoder.garbled_lines))
        if decoder.bytes_since_sample > _GIVE_UP_AFTER_BYTES:
            self._fail(problems.GARBLED)

    def errors_received(self, data: bytes) -> None:
        self._errors = (self._errors + data)[-2048:]

    def ended(self, status: int | None) -> None:
        if self.decoder.started or status is None:
            self._fail(problems.ended_problem(status, self._errors))
        else:
            self._fail(self._launch_problem(status))

    def give_up(self) -> None:
        if not self.decoder.started:
            self._fail(self._launch_problem(None))
        else:
            self._fail(problems.GARBLED if self.decoder.garbled_lines else problems.STALLED)

    def _launch_problem(self, status: int | None) -> LinkProblem:
        return problems.launch_problem(self._python, status, self.decoder.noise + self._errors)

    def _fail(self, problem: LinkProblem) -> None:
        self.problem = self.problem or problem
        self.changed.set()


class Link:
    def __init__(
        self, node: int, settings: Start, transport: Transport, sink: Sink, bundle_ticks: int = 1
    ) -> None:
        """With `bundle_ticks` above 1, the sink must queue samples and decode reports."""
        self._node = node
        self._bundle_ticks = bundle_ticks
        self._settings = settings
        self._transport = transport
        self._sink = sink
        self._paused = node in settings.paused
        self._interval_s = settings.interval_s
        self._session: _Session | None = None
        self._retry_now = asyncio.Event()
        self._monitor: MonitorState = "running"
        self._monitor_runs = asyncio.Event()
        self._monitor_runs.set()

    def set_paused(self, paused: bool) -> None:
        if paused != self._paused and self._session is not None:
            self._session.changed.set()
        self._paused = paused

    def set_interval(self, interval_s: float) -> None:
        self._interval_s = interval_s
        if self._session is not None:
            self._session.changed.set()

    def set_monitor_state(self, state: MonitorState) -> None:
        """The agent closes NVML while the monitor is stalled, and ends once it is gone."""
        self._monitor = state
        if state == "running":
            self._monitor_runs.set()
        else:
            self._monitor_runs.clear()
        if self._session is not None:
            self._session.changed.set()

    @property
    def _releases_gpus(self) -> bool:
        return self._paused or self._monitor != "running"

    def retry_now(self) -> None:
        self._retry_now.set()

    async def run(self) -> None:
        failures = 0
        while True:
            await self._monitor_runs.wait()
            began = time.monotonic()
            session = _Session(
                self._node, self._settings.python, self._sink, self._bundle_ticks > 1
            )
            self._session = session
            try:
                problem = await self._run_session(session)
            except problems.LinkError as error:
                problem = error.problem
            except Exception as error:  # one link's error must not stop the others
                problem = problems.connection_problem(error)
            self._transport.forget(self._settings.hosts[self._node])
            if problem is None:
                continue
            failures = 1 if session.samples > 10 else failures + 1
            may_be_transient = (
                problem.stage == "network"
                and not session.decoder.started
                and failures <= _QUIET_RETRIES
                and time.monotonic() - began < _QUIET_FOR_S
            )
            if not may_be_transient:
                self._sink.event(LinkDown(self._node, problem))
            self._retry_now.clear()
            # Back off further after a refused login: sites ban hosts that keep trying.
            await _wait(self._retry_now, backoff_s(failures + 6 * (problem.stage == "login")))

    async def _run_session(self, session: _Session) -> LinkProblem | None:
        """None if the agent was ended because the monitor is gone."""
        settings = self._settings
        host = settings.hosts[self._node]
        launch = (
            builtin.locally(settings.python, session)
            if host == THIS_HOST
            else self._transport.launch(host, settings.python, session, "agent")
        )
        async with launch as write:
            session.heard_at = time.monotonic()
            write(
                payload.program()
                + payload.settings_line(
                    interval_s=self._interval_s,
                    lease_s=_LEASE_S,
                    paused=self._releases_gpus,
                    ignored_adapters=settings.ignored_adapters,
                    timings_dir=settings.timings_dir,
                    timings_every=settings.timings_every,
                    packed=True,
                    bundle_ticks=self._bundle_ticks,
                )
            )
            renewed_at = time.monotonic()
            while session.problem is None and self._monitor != "gone":
                session.queued_ticks = self._bundle_ticks if self._interval_s == BUNDLED_AT_S else 1
                stalls_at = session.heard_at + _STALLED_AFTER_S + self._interval_s
                wait_s = min(_LEASE_S / 3, max(_CHECK_EVERY_S, stalls_at - time.monotonic()))
                due_at = time.monotonic() + wait_s
                await _wait(session.changed, wait_s)
                is_due = session.changed.is_set() or time.monotonic() > renewed_at + _LEASE_S / 4
                session.changed.clear()
                # If this process is running late, samples may be waiting unread, and reconnecting
                # would only add load.
                on_time = time.monotonic() < due_at + _LATE_S
                silent_s = time.monotonic() - session.heard_at
                if on_time and silent_s > _STALLED_AFTER_S + self._interval_s:
                    session.give_up()
                # Before it has started, the loader would read a command as code.
                elif is_due and session.decoder.started:
                    renewed_at = time.monotonic()
                    write(every(self._interval_s) + (PAUSE if self._releases_gpus else RUN))
            return session.problem


async def _wait(event: asyncio.Event, at_most_s: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(at_most_s):
            await event.wait()
