"""From a key to an operation: ask, hand it to `operations`, and tell what came of it."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from textual.app import App, SuspendNotSupported

from gputui import hostlist
from gputui.diagnosis.node import Node
from gputui.errors import GputuiError
from gputui.model import Outcome, Result
from gputui.monitor import Monitor
from gputui.operations import Operations
from gputui.text import counted
from gputui.ui.dialogs import Confirm, Dialog
from gputui.ui.drain_dialogs import Case, DrainDialog, UndrainDialog, named

T = TypeVar("T")
Done = Callable[[], None]

OPERATIONS_GROUP = "operations"
_TROUBLE = (Outcome.REFUSED, Outcome.FAILED, Outcome.UNKNOWN)
_TROUBLE_SHOWN_S = 20
# A shell that fails this soon has printed why, and the UI must not wipe that away.
_QUICK_FAILURE_S = 15


class Actions:
    def __init__(self, app: App[int], monitor: Monitor) -> None:
        self._app = app
        self._monitor = monitor
        self._operations = Operations(monitor.site)

    def drain(self, nodes: Sequence[Node], done: Done, case: Case | None = None) -> None:
        self._ask(
            DrainDialog(nodes, self._operations, case),
            lambda decision: self._operations.drain(
                decision.reasons, decision.allow, decision.shown
            ),
            done,
        )

    def undrain(self, nodes: Sequence[Node], done: Done) -> None:
        self._ask(
            UndrainDialog(nodes, self._operations),
            lambda decision: self._operations.undrain(
                list(decision.reasons), decision.allow, shown=decision.shown
            ),
            done,
        )

    def pause(self, nodes: Sequence[Node], done: Done) -> None:
        names = [node.name for node in nodes]
        if all(node.pause for node in nodes):
            text = "Every operator's gputui opens NVML there again, which blocks a GPU reset."
            dialog = Confirm(f"Resume watching {named(names)}?", "resume", [("", ""), (text, "")])
            self._ask(dialog, lambda _: self._operations.unpause(names), done)
        else:
            text = (
                "Every operator's gputui closes its NVML handles there, so that a GPU can be "
                "reset. Until someone resumes it, nobody sees those GPUs. Jobs are not touched."
            )
            dialog = Confirm(f"Pause {named(names)}?", "pause", [("", ""), (text, "")])
            self._ask(dialog, lambda _: self._operations.pause(names), done)

    def trust(self, nodes: Sequence[Node], done: Done) -> None:
        offers = {
            n.problem.offer.host: n.problem.offer for n in nodes if n.problem and n.problem.offer
        }
        if not offers:
            self._app.notify("No host key is waiting to be trusted.")
            return
        paragraphs = [
            ("", ""),
            ("Compare these with what the nodes' consoles show:", ""),
            *((f"  {offer.host}  {offer.fingerprint}", "accent") for offer in offers.values()),
        ]
        dialog = Confirm(f"Trust {counted(len(offers), 'new host key')}?", "trust", paragraphs)
        self._ask(dialog, lambda _: self._operations.trust(list(offers.values())), done)

    def shell(self, nodes: Sequence[Node], done: Done) -> None:
        self._app.run_worker(self._shell(self._monitor.hosts[nodes[0].name]))

    def _ask(
        self, dialog: Dialog[T], operate: Callable[[T], Awaitable[list[Result]]], done: Done
    ) -> None:
        def answered(answer: T | None) -> None:
            if answer is not None:
                done()
                self._app.run_worker(self._report(operate(answer)), group=OPERATIONS_GROUP)

        self._app.push_screen(dialog, answered)

    async def _report(self, operation: Awaitable[list[Result]]) -> None:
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


def complain(app: App[int], error: GputuiError) -> None:
    app.notify(str(error), severity="error", timeout=_TROUBLE_SHOWN_S, markup=False)


def announce(app: App[int], results: Sequence[Result]) -> None:
    alike: dict[tuple[Outcome, str], list[str]] = {}
    for result in results:
        detail = result.detail if result.outcome in _TROUBLE or len(results) == 1 else ""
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
