"""From a key to a run: ask, pass it to `RunControl`, and show the result."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from textual.app import App

from gputui.burnin import catalogue, reports, suites
from gputui.burnin.control import Proposal, RunControl
from gputui.burnin.reports.order import Order, order_of
from gputui.core import hostlist
from gputui.core.check_results import RunRecord
from gputui.core.errors import GputuiError
from gputui.monitoring.monitor import Monitor
from gputui.ui.base_screen import OPERATIONS_GROUP, BaseScreen
from gputui.ui.burnin.recovery_screen import RecoveryScreen
from gputui.ui.burnin.run_loader import Digest, RunLoader
from gputui.ui.burnin.run_screen import RunScreen
from gputui.ui.burnin.start_dialog import StartDialog
from gputui.ui.node_actions.drain_dialogs import named
from gputui.ui.node_actions.keys import announce, complain, report_lock_waits
from gputui.ui.save_file import PATH_SHOWN_S, write_new
from gputui.ui.widgets.dialogs import Confirm


class BurninActions:
    def __init__(self, app: App[int], monitor: Monitor) -> None:
        self._app = app
        self._monitor = monitor
        self._config = monitor.site.config

    @functools.cached_property
    def _control(self) -> RunControl:
        """A read-only site has none, and may still save a report."""
        return RunControl(self._monitor.site)

    def suite(self, target: str, done: Callable[[], None] | None = None, first: str = "") -> None:
        def names() -> list[str]:
            return sorted(suites.suite_names(self._config), key=lambda name: name != first)

        def load(name: str) -> suites.Suite:
            return suites.load_suite(name, self._config)

        self._work(self._offer(f"Burn in {target}?", target, names, load, done, hold=True))

    def check(self, target: str, done: Callable[[], None] | None = None) -> None:
        def names() -> list[str]:
            return list(catalogue.checks(self._config))

        def load(name: str) -> suites.Suite:
            return suites.single_check(name, {}, self._config)

        self._work(self._offer(f"Check {target}?", target, names, load, done, hold=False))

    def show_recovery(self, run_id: int, node: str = "") -> None:
        if isinstance(self._app.screen, BaseScreen):
            loader = RunLoader(self._monitor.site)
            self._app.push_screen(RecoveryScreen(self._monitor, loader, run_id, node))
        else:
            self._app.notify(f"Recovery {run_id} has started. Press 3 to watch it.")

    def release(self, digest: Digest) -> None:
        async def release() -> None:
            announce(self._app, await self._control.release(digest.run.id))
            self._monitor.refresh()

        if not digest.releasable:
            text = "Each failed a check in another run. `gputui burnin show` says which to repeat."
            self._app.notify(text, title="No node can be released", severity="warning")
            return
        text = "They passed every step. New jobs may start there at once."
        if kept := set(digest.run.held) - set(digest.releasable):
            text += f" Still drained, with a check yet to pass: {hostlist.compress(kept)}."
        self._confirm(f"Release {named(digest.releasable)}?", "release", text, release)

    def resume(self, digest: Digest) -> None:
        run = digest.run
        text = f"It continues where it stopped, on {named(run.nodes)}, and repeats nothing."
        self._confirm(f"Resume run {run.id}?", "resume", text, lambda: self._control.resume(run.id))

    def retry(self, digest: Digest) -> None:
        run_id = digest.run.id
        self._confirm(
            f"Retry what did not pass in run {run_id}?",
            "retry",
            f"Only those steps run again, on {named(digest.not_passed)}.",
            lambda: self._control.resume(run_id, retry_failed=True),
        )

    def cancel(self, digest: Digest) -> None:
        async def cancel() -> None:
            if left := await self._control.cancel(run.id):
                self._app.notify(left, timeout=PATH_SHOWN_S, markup=False)

        run = digest.run
        text = f"Its processes are ended on {named(run.nodes)}. Its results so far are kept."
        if run.kind == "recovery":
            text = "Its nodes stay drained. A reset or a reboot that has begun is not undone."
        self._confirm(f"Cancel run {run.id}?", "cancel", text, cancel)

    def save_report(self, digest: Digest) -> None:
        async def save() -> None:
            order = order_of(digest.run, self._config.tranches)
            path = await asyncio.to_thread(_write_report, digest.record, order)
            self._app.notify(f"Wrote {path}", timeout=PATH_SHOWN_S, markup=False)

        self._work(save())

    async def _offer(
        self,
        title: str,
        target: str,
        names: Callable[[], list[str]],
        load: Callable[[str], suites.Suite],
        done: Callable[[], None] | None,
        *,
        hold: bool,
    ) -> None:
        def answered(proposal: Proposal | None) -> None:
            if proposal is not None:
                if done:
                    done()
                self._work(self._start(proposal))

        asked_on = self._app.screen
        choices = await asyncio.to_thread(names)
        if self._app.screen is asked_on:  # a key that was typed twice opens one dialog
            dialog = StartDialog(title, self._control, target, choices, load, hold=hold)
            self._app.push_screen(dialog, answered)

    async def _start(self, proposal: Proposal) -> None:
        run_id = await self._control.start(proposal)
        self._monitor.refresh()
        if isinstance(self._app.screen, BaseScreen):
            self._app.push_screen(RunScreen(self._monitor, RunLoader(self._monitor.site), run_id))
        else:
            self._app.notify(f"Run {run_id} has started. Press 3 to watch it.")

    def _confirm(
        self, title: str, verb: str, text: str, operate: Callable[[], Awaitable[Any]]
    ) -> None:
        def answered(confirmed: bool | None) -> None:
            if confirmed:
                self._work(operate())

        self._app.push_screen(Confirm(title, verb, [("", ""), (text, "")]), answered)

    def _work(self, operation: Awaitable[Any]) -> None:
        async def guarded() -> None:
            report_lock_waits(self._app)
            try:
                await operation
            except GputuiError as error:
                complain(self._app, error)

        self._app.run_worker(guarded(), group=OPERATIONS_GROUP)


def _write_report(record: RunRecord, order: Order) -> Path:
    page, run_id = reports.render(record, "html", order), record.run.id
    return write_new(f"burnin-{run_id}", "html", page, f"burnin report {run_id}")
