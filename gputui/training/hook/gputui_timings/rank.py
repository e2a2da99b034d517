"""This process as a rank: it takes events from the wrappers, and reports to the heartbeat."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from threading import get_ident
from time import monotonic
from types import MethodType
from typing import Any, TypeVar, cast

from . import identity, process
from .clocks import Captures, CudaClock, HostClock, gpu_name, training_device
from .heartbeat import Heartbeat
from .ledger import Ledger

F = TypeVar("F", bound=Callable[..., Any])

_STUCK_AFTER_S = 2.0
_LONGEST_ERROR = 100


def guarded(function: F) -> F:
    """An error in it switches timing off, and the job goes on. Once off, it returns None."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if RANK.is_off:
            return None
        try:
            return function(*arguments)
        except Exception as error:
            RANK.handle_error(error)
            return None

    return cast(F, call)


def _came_from_signal_handler(error: Exception) -> bool:
    """A job's signal handler can run inside our code, and what it raises belongs to the job."""
    import signal
    import traceback

    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


class Rank:
    def __init__(self) -> None:
        self.is_off = False
        self.has_torch = False
        self._warned = threading.Lock()
        self._heartbeat: Heartbeat | None = None
        self._reset()
        if os.getpid() == process.STARTED_PID:
            self._started_at = process.STARTED_AT

    def _reset(self) -> None:
        self.captures = Captures()
        self.facts: dict[str, Any] = {}
        self.has_stepped = False
        self.is_on_cuda = False
        self.ledger = Ledger()
        self._clock: HostClock | CudaClock = HostClock()
        self._thread = threading.main_thread().ident
        self.in_phase = False
        self._started_at = self.active_at = monotonic()
        # The training thread, once it steps by the host's clock.
        self.host_thread: int | None = None
        self._stepper: int | None = None  # the optimizer that opened this step
        self._followers: tuple[int, ...] = ()  # and those that have stepped since
        self._steps_by_hand = False
        # Whether gradients were computed since an optimizer last stepped. None until they first
        # are.
        self.has_new_gradients: bool | None = None
        self.in_eval_mode: set[int] = set()  # modules, since the last backward pass
        self.is_evaluating = False
        self._last_step = (0, self.active_at)  # as the heartbeat saw it: its number, and when

    def forked(self) -> None:
        if self._heartbeat:
            self._heartbeat.disown()
        self._heartbeat = None
        self._reset()

    def switch_off(self, cause: Exception | str) -> None:
        self.is_off = True
        if self._heartbeat:
            self._heartbeat.abandon()
        if self._warned.acquire(blocking=False):
            if isinstance(cause, Exception):
                cause = f"{cause!r}. This may be a bug in gputui: please report it."
            process.warn(f"timing is off, and training goes on: {cause}")

    def handle_error(self, error: Exception) -> None:
        if _came_from_signal_handler(error):
            raise error
        self.switch_off(error)

    def device_failed(self, error: RuntimeError) -> None:
        """A CUDA call of ours raised. The rank goes on reporting, since it is the one to find."""
        if _came_from_signal_handler(error):
            raise error
        first_line = str(error).strip().partition("\n")[0] or type(error).__name__
        self.facts.setdefault("error", first_line[:_LONGEST_ERROR])

    @guarded
    def start_reporting(self) -> None:
        """Starts the heartbeat, now that this process is known to be a rank."""
        if self._heartbeat:
            return
        if identity.is_helper():
            self.is_off = True
            return
        self.facts = {**identity.describe(), **self.facts}
        self._heartbeat = Heartbeat(self._report, self.switch_off)
        self._heartbeat.start()

    announce = start_reporting  # its released name

    @guarded
    def is_training_thread(self) -> bool:
        """Whether this is the training thread.

        Autograd's threads count, since it waits for them.
        """
        if get_ident() == self._thread:
            return True
        return self.has_torch and sys.modules["torch"]._C._current_graph_task_id() != -1

    @guarded
    def begin(self, phase: str, is_backward: bool = False) -> bool:
        """True if the phase began, and so must be ended. Of nested phases, the outermost counts."""
        if self.in_phase or not self.is_training_thread():
            return False
        self.in_phase, self.active_at = True, monotonic()
        self._clock.mark(self.ledger.begin, phase, is_backward)
        return True

    @guarded
    def end(self, how: Callable[[Ledger, float], None] = Ledger.end) -> None:
        if self.in_phase:  # it is not in a child that was forked inside the phase
            self.in_phase, self.active_at = False, monotonic()
            self._clock.mark(MethodType(how, self.ledger))

    def optimizer_step(self, optimizer: object) -> None:
        """It does what `guarded` does inline, to save a call on every step."""
        if self._steps_by_hand or self.is_off:
            return
        try:
            if self.captures.active:  # nothing runs until the graph is replayed
                self.captures.optimizer = self.captures.optimizer or optimizer
                return
            if self.has_new_gradients is False:  # ZeRO steps each parameter group by itself
                self.active_at = monotonic()
                return
            if self.has_new_gradients:
                self.has_new_gradients = False
            if id(optimizer) == self._stepper and get_ident() == self.host_thread:
                self._followers, self.active_at = (), monotonic()
                self.ledger.step(self.active_at)
            elif self._opens_a_step(id(optimizer)):
                self._step()
        except Exception as error:
            self.handle_error(error)

    def _opens_a_step(self, optimizer: int) -> bool:
        """With several optimizers, a new step begins when one of them steps a second time."""
        if self._stepper and optimizer != self._stepper and optimizer not in self._followers:
            self._followers += (optimizer,)
            return False
        self._stepper, self._followers = optimizer, ()
        return True

    @guarded
    def note(self, what: Callable[..., None], *details: Any) -> None:
        self._clock.mark(MethodType(what, self.ledger), *details)

    @guarded
    def manual_step(self) -> None:
        counted_already = not self._steps_by_hand and self._stepper is not None
        self._steps_by_hand = True
        if not counted_already:
            self._step()

    def _step(self) -> None:
        if get_ident() != self._thread and not self.is_training_thread():
            if self.has_stepped and self._thread in sys._current_frames():
                return
            self._thread = get_ident()
        self.active_at = monotonic()
        if not self.has_stepped:
            self._first_step()
        if isinstance(self._clock, CudaClock):
            self._clock.mark(self.ledger.step)
            self._clock.follow_step()
        else:
            self.ledger.step(self.active_at)
            self.host_thread = self._thread
        if not self._heartbeat:
            self.start_reporting()

    def _first_step(self) -> None:
        self.has_stepped = True
        self.facts["first_step_s"] = self.active_at - self._started_at
        cuda = sys.modules["torch"].cuda if self.has_torch else None
        try:
            if cuda and (device := training_device(cuda)) is not None:
                if name := gpu_name(sys.modules["torch"], device):
                    self.facts["gpu"] = name
                self._clock = CudaClock(cuda, device, self.captures, self.device_failed)
                self.is_on_cuda = True
        except RuntimeError as error:
            self.device_failed(error)

    def _report(self, is_last: bool) -> dict[str, Any]:
        quiet_s = max(0.0, monotonic() - self.active_at)
        if is_last or quiet_s > _STUCK_AFTER_S:
            self._clock.catch_up()
        report = {
            **self.facts,
            **self.ledger.report(),
            "uptime_s": monotonic() - self._started_at,
            "quiet_s": quiet_s,
        }
        if (phase := self.ledger.activity) and not is_last:
            report["phase"] = phase
        if report["steps"] != self._last_step[0] or phase in ("checkpoint", "evaluation"):
            self._last_step = (report["steps"], monotonic())
        report["since_step_s"] = monotonic() - self._last_step[1]
        return report

    survive = handle_error  # its released name


RANK = Rank()
os.register_at_fork(after_in_child=RANK.forked)
