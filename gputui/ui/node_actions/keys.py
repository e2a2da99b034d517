"""From a key to an action: show its dialog, apply it, and report the results."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

from textual.app import App, SuspendNotSupported

from gputui.actions import repairs
from gputui.actions.acks import Acknowledge, Unacknowledge
from gputui.actions.action import Action, Option
from gputui.actions.pause import Pause, Unpause
from gputui.actions.repairs import NextStep, RepairStep
from gputui.actions.trust import Trust, offers_in
from gputui.core import hostlist
from gputui.core.errors import GputuiError
from gputui.core.model import Job, Outcome, Result
from gputui.core.repair_state import SUITE
from gputui.diagnosis.node import Node
from gputui.monitoring.fleet_status import open_recovery
from gputui.monitoring.monitor import Monitor
from gputui.store.locks import on_lock_wait
from gputui.ui.base_screen import OPERATIONS_GROUP
from gputui.ui.node_actions.ack_dialog import AckDialog, Answer, choices
from gputui.ui.node_actions.action_dialog import ActionDialog
from gputui.ui.node_actions.drain_dialogs import Case, Decision, DrainDialog, UndrainDialog
from gputui.ui.node_actions.repair_dialog import LineDialog
from gputui.ui.widgets.dialogs import Dialog

if TYPE_CHECKING:
    from gputui.ui.app import GputuiApp

T = TypeVar("T")
Done = Callable[[], None]

_TROUBLE = (Outcome.REFUSED, Outcome.FAILED, Outcome.UNKNOWN)
_TROUBLE_SHOWN_S = 20
_OFFER_SHOWN_S = 10
# A shell that fails this soon has printed why, and the UI must not wipe that away.
_QUICK_FAILURE_S = 15


class Actions:
    def __init__(self, app: App[int], monitor: Monitor) -> None:
        self._app = app
        self._monitor = monitor
        self._site = monitor.site

    def drain(self, nodes: Sequence[Node], done: Done, case: Case | None = None) -> None:
        dialog = DrainDialog(nodes, self._site, case, cast("GputuiApp", self._app).forecast)

        async def drain(_: Decision) -> list[Result]:
            results = await dialog.action.apply()
            if any(result.outcome is Outcome.DRAINED for result in results):
                offer = (
                    "A reboot destroys the evidence for a warranty claim. Press e to collect it."
                )
                self._app.notify(offer, timeout=_OFFER_SHOWN_S)
            return results

        self._ask(dialog, drain, done)

    def undrain(self, nodes: Sequence[Node], done: Done) -> None:
        dialog = UndrainDialog(nodes, self._site)

        async def undrain(decision: Decision) -> list[Result]:
            if decision.burn_in:
                self._burn_in(decision.burn_in, done)
                return []
            return await dialog.action.apply()

        self._ask(dialog, undrain, done)

    def repair(self, nodes: Sequence[Node], done: Done) -> None:
        """The next step of the repair, whichever that is."""
        names = [node.name for node in nodes]
        match repairs.next_step(nodes):
            case NextStep.DRAIN_FIRST:
                serving = hostlist.compress(repairs.undrained(nodes))
                self._app.notify(f"Drain {serving} first: press d.", markup=False)
            case NextStep.SEND:
                self._record(repairs.SendToRepair(self._site, names), done)
            case NextStep.TAKE_BACK:
                self._record(repairs.BackFromRepair(self._site, names), done)
            case NextStep.BURN_IN:
                self._burn_in(names, done)
            case NextStep.WAIT:
                self._app.notify("The burn-in is running. Press 3 to watch it.")
            case NextStep.UNDRAIN:
                self.undrain(nodes, done)
            case None:
                self._app.notify("These nodes are at different stages of repair. Mark fewer.")

    def collect(self, nodes: Sequence[Node], done: Done) -> None:
        from gputui.actions.evidence import Collect  # it loads the SSH client

        async def collect(action: Action) -> list[Result]:
            self._app.notify("Collecting. The bug report can take minutes.")
            return await action.apply()

        hosts = self._hosts(nodes)
        # In a group of its own, so that quitting does not wait for it.
        self._ask(ActionDialog(Collect(self._site, hosts)), collect, done, group="collect")

    def requeue(self, nodes: Sequence[Node], done: Done) -> None:
        if jobs := list({job.id: job for node in nodes for job in node.jobs}.values()):
            self.requeue_jobs(jobs, done, nodes[0].name if len(nodes) == 1 else None)
        else:
            self._app.notify("No job is running there.")

    def requeue_jobs(self, jobs: Sequence[Job], done: Done, for_node: str | None = None) -> None:
        from gputui.actions.requeue import Requeue

        monitor = self._monitor
        faulty = {n.name for n in monitor.nodes if any(f.advises_drain for f in n.findings)}
        try:
            action = Requeue(
                self._site, jobs, for_node=for_node, faulty=faulty, reports=monitor.jobs.reports
            )
        except GputuiError as error:
            complain(self._app, error)
        else:
            self.confirm(action, done)

    def reset(self, nodes: Sequence[Node], done: Done) -> None:
        from gputui.actions.reset import Reset, gpus_to_reset  # it loads the SSH client

        async def reset(action: Action) -> list[Result]:
            self._app.notify("Resetting. The monitors must let go first.")
            return await action.apply()

        vendors = {node.name: node.vendor for node in nodes}
        action = Reset(self._site, self._hosts(nodes), gpus_to_reset(nodes), vendors=vendors)
        self._ask(ActionDialog(action), reset, done)

    def reboot(self, nodes: Sequence[Node], done: Done) -> None:
        from gputui.actions.reboot import Reboot  # it loads the SSH client

        action = Reboot(self._site, self._hosts(nodes))

        async def wait() -> list[Result]:
            return [r for r in await action.wait() if r.name in action.under_way]

        async def request(_: Action) -> list[Result]:
            requests = await action.request()
            # In a group of its own, so that quitting does not wait for the boot.
            self._app.run_worker(self._report(wait()), group="reboot")
            return requests

        self._ask(ActionDialog(action), request, done)

    def recover(self, nodes: Sequence[Node], done: Done) -> None:
        """Shows the recovery that they are in, or offers one."""
        from gputui.recovery.recover import Recover  # it loads the SSH client

        burn_in = cast("GputuiApp", self._app).burn_in
        recoveries = [open_recovery(node) for node in nodes]
        runs = {each.run if each and not each.may_start_again else None for each in recoveries}
        if len(runs) == 1 and (run_id := runs.pop()):
            burn_in.show_recovery(run_id, nodes[0].name)
            return
        try:
            action = Recover(self._site, nodes, self._hosts(nodes))
        except GputuiError as error:
            complain(self._app, error)
            return

        async def start(_: Action) -> list[Result]:
            results = await action.apply()
            if action.run_id is not None:
                burn_in.show_recovery(action.run_id)
            return [result for result in results if result.outcome is not Outcome.STARTED]

        self._ask(ActionDialog(action), start, done)

    def reset_breaker(self) -> None:
        from gputui.recovery.breaker import ResetBreaker

        async def reset(action: Action) -> list[Result]:
            [result] = await action.apply()
            self._app.notify(result.detail)
            return []

        self._ask(ActionDialog(ResetBreaker(self._site)), reset, lambda: None)

    def acknowledge(self, nodes: Sequence[Node], done: Done) -> None:
        def apply(answer: Answer) -> Awaitable[list[Result]]:
            verb, claims, for_s, reason = answer
            names = list({key.node: None for key in claims})
            if verb == "lift":
                return Unacknowledge(self._site, names, claims).apply()
            silence = verb == "silence"
            return Acknowledge(self._site, names, claims, for_s, reason, silence=silence).apply()

        if offered := choices(nodes, self._monitor.notices):
            self._ask(AckDialog(offered, self._monitor.acks), apply, done)
        else:
            self._app.notify("Nothing here asks for attention.")

    def pause(self, nodes: Sequence[Node], done: Done) -> None:
        kind = Unpause if all(node.pause for node in nodes) else Pause
        self.confirm(kind(self._site, [node.name for node in nodes]), done)

    def trust(self, nodes: Sequence[Node], done: Done) -> None:
        if offers := offers_in(node.problem for node in nodes):
            self.confirm(Trust(self._site, offers), done)
        else:
            self._app.notify("No host key is waiting to be trusted.")

    def confirm(self, action: Action, done: Done) -> None:
        """Shows any action's preview, and applies it on a yes."""
        self._ask(ActionDialog(action), lambda action: action.apply(), done)

    def shell(self, nodes: Sequence[Node], done: Done) -> None:
        self._app.run_worker(self._shell(self._monitor.hosts[nodes[0].name]))

    def _hosts(self, nodes: Sequence[Node]) -> dict[str, str]:
        return {node.name: self._monitor.hosts[node.name] for node in nodes}

    def _record(self, step: RepairStep, done: Done) -> None:
        def apply(text: str) -> Awaitable[list[Result]]:
            step.text = text
            return step.apply()

        [[note]] = step.preview(Option.by_key).blocks
        title = step.question(step.nodes)
        self._ask(
            LineDialog(title, note.text, step.prompt, step.checked, step.max_length), apply, done
        )

    def _burn_in(self, names: Sequence[str], done: Done) -> None:
        cast("GputuiApp", self._app).burn_in.suite(hostlist.compress(names), done, first=SUITE)

    def _ask(
        self,
        dialog: Dialog[T],
        operate: Callable[[T], Awaitable[list[Result]]],
        done: Done,
        group: str = OPERATIONS_GROUP,
    ) -> None:
        def answered(answer: T | None) -> None:
            if answer is not None:
                done()
                self._app.run_worker(self._report(operate(answer)), group=group)

        self._app.push_screen(dialog, answered)

    async def _report(self, operation: Awaitable[list[Result]]) -> None:
        report_lock_waits(self._app)
        try:
            results = await operation
        except GputuiError as error:
            complain(self._app, error)
            return
        self._monitor.refresh()
        announce(self._app, results)

    async def _shell(self, host: str) -> None:
        config_file = self._monitor.site.ssh.config_file
        command = ["ssh", *(["-F", config_file] if config_file else []), "--", host]
        if host == hostlist.THIS_HOST:
            command = [os.environ.get("SHELL") or "sh"]
        try:
            # The event loop runs on meanwhile: this monitor must still obey a pause.
            with self._app.batch_update(), self._app.suspend():
                problem = await _in_terminal(command)
        except SuspendNotSupported:
            problem = "This terminal cannot be handed to a shell."
        self._app.screen.refresh(layout=True)
        if problem:
            self._app.notify(problem, severity="error", markup=False)


def report_lock_waits(app: App[int]) -> None:
    """For the calling task: shows who holds a lock that it has to wait for."""
    on_lock_wait.set(
        lambda text: app.notify(text, severity="warning", timeout=_TROUBLE_SHOWN_S, markup=False)
    )


def complain(app: App[int], error: GputuiError) -> None:
    app.notify(str(error), severity="error", timeout=_TROUBLE_SHOWN_S, markup=False)


def announce(app: App[int], results: Sequence[Result]) -> None:
    alike: dict[tuple[Outcome, str], list[str]] = {}
    for result in results:
        telling = (
            result.outcome in (*_TROUBLE, Outcome.RECORDED, Outcome.EVICTED) or len(results) == 1
        )
        detail = result.detail if telling else ""
        alike.setdefault((result.outcome, detail), []).append(result.name)
    for (outcome, detail), names in alike.items():
        trouble = outcome in _TROUBLE
        app.notify(
            f"{hostlist.compress(names)} {outcome}" + (f": {detail}" if detail else ""),
            severity="error" if trouble else "information",
            timeout=_TROUBLE_SHOWN_S if trouble else None,
            markup=False,
        )


async def _in_terminal(command: list[str]) -> str | None:
    loop = asyncio.get_running_loop()
    interrupt = signal.signal(signal.SIGINT, lambda *_: None)  # ctrl+c is for the shell alone
    try:
        began = loop.time()
        status = await (await asyncio.create_subprocess_exec(*command)).wait()
        if status > 0 and loop.time() - began < _QUICK_FAILURE_S:
            os.write(1, b"\nPress enter to return to gputui. ")
            with contextlib.suppress(OSError):
                await asyncio.to_thread(os.read, 0, 1024)
    except OSError as error:
        return f"Cannot run {command[0]}: {error.strerror}."
    finally:
        signal.signal(signal.SIGINT, interrupt)
    return None
