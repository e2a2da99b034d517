"""The child process that reads the GPUs, and the watchdog that keeps one running.

A driver can crash or hang its caller, and its handles block a GPU reset. A child that can be ended
solves both.
"""

import ctypes
import json
import os
import select
import subprocess
import sys
import time
from typing import Dict, Optional

from . import bootstrap
from .backends import backend_of
from .driver import HUNG_AFTER_S, SLOW_AFTER_S, GpuPoller, Report, bare_report
from .files import Files

_ANSWER_WITHIN_S = 0.8
_REPLACE_HUNG_AFTER_S = 60.0
_RESTART_AFTER_S = 5.0
_POLLS_PER_LIBRARY_CHECK = 30


def main(sources: Dict[str, str]) -> None:
    """The child: answers each line on stdin with a report, and ends when stdin does."""
    # A library that prints must not garble the reports.
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    files = Files.of_this_host()
    driver = GpuPoller(backend_of(files)(files))
    _return_freed_memory()
    try:
        for polls, _ in enumerate(iter(sys.stdin.buffer.readline, b""), start=1):
            print(json.dumps(driver.poll()), file=reports, flush=True)
            if polls % _POLLS_PER_LIBRARY_CHECK == 0 and _library_was_replaced():
                break
    finally:
        os._exit(0)  # without waiting for threads that are stuck in the driver


def _return_freed_memory() -> None:
    """Compiling pynvml takes megabytes, which glibc would keep."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)


def _library_was_replaced() -> bool:
    """After a driver upgrade our old copy still works, but new jobs get a version mismatch."""
    mappings = Files().text("/proc/self/maps").splitlines()
    return any("libnvidia-ml" in line and line.endswith("(deleted)") for line in mappings)


class Sampler:
    def __init__(self, sources: Dict[str, str]) -> None:
        self._program = bootstrap.pack(sources, "sampler")
        self._child: Optional[subprocess.Popen[bytes]] = None
        self._killed = False
        self._start_at = 0.0
        self._asked_at: Optional[float] = None
        self._hung_since: Optional[float] = None
        self._received = b""
        self._last = bare_report("starting")

    def poll(self) -> Report:
        now = time.monotonic()
        self._reap(now)
        if self._child is None and now >= self._start_at:
            self._spawn()
        if self._child is not None and not self._killed:
            self._ask(now)
        if self._last["state"] != "hung":
            self._hung_since = None
        elif self._hung_since is None:
            self._hung_since = now
        elif now - self._hung_since > _REPLACE_HUNG_AFTER_S:
            self._kill()
        report, self._last = self._last, dict(self._last, xids=[])
        return report

    def release(self) -> bool:
        """Lets go of the driver. False while the child is stuck and cannot be killed."""
        self._kill()
        if self._child is not None:
            try:
                self._child.wait(_ANSWER_WITHIN_S)
            except subprocess.TimeoutExpired:
                return False
        self._reap(time.monotonic())
        self._last, self._start_at = bare_report("starting"), 0.0
        return True

    def _spawn(self) -> None:
        self._killed, self._asked_at, self._hung_since, self._received = False, None, None, b""
        try:
            self._child = subprocess.Popen(
                [sys.executable, *bootstrap.python_arguments("sampler")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        except OSError as error:
            self._last = bare_report("failed", f"the sampler did not start: {error.strerror}")
            self._start_at = time.monotonic() + _RESTART_AFTER_S
        else:
            self._send(self._program)

    def _kill(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._killed = True

    def _reap(self, now: float) -> None:
        """Collects a child that has exited.

        Only then is it replaced, so stuck ones never pile up.
        """
        if self._child is None or self._child.poll() is None:
            return
        self._child.communicate()
        if not self._killed:
            status = self._child.returncode
            crash = bare_report("failed", f"the sampler ended with status {status}")
            self._last = crash if status else bare_report("starting")
            self._start_at = now + _RESTART_AFTER_S if status else now
        self._child = None

    def _send(self, data: bytes) -> None:
        assert self._child is not None
        assert self._child.stdin is not None
        try:
            self._child.stdin.write(data)
            self._child.stdin.flush()
        except BrokenPipeError:
            pass  # the next poll reaps it

    def _ask(self, now: float) -> None:
        if self._asked_at is None:
            self._send(b"\n")
            self._asked_at = now
        report = self._receive(now + _ANSWER_WITHIN_S)
        if report is not None:
            self._asked_at = None
            # A fresh child that is starting has not shown that the hang or the crash is over.
            if report["state"] != "starting" or self._last["state"] not in ("hung", "failed"):
                self._last = report
        elif now - self._asked_at >= HUNG_AFTER_S:
            self._last = bare_report("hung")
        elif now - self._asked_at >= SLOW_AFTER_S and self._last["state"] == "ok":
            self._last = bare_report("starting")

    def _receive(self, deadline: float) -> Optional[Report]:
        assert self._child is not None
        assert self._child.stdout is not None
        pipe = self._child.stdout.fileno()
        while not self._received.endswith(b"\n"):
            ready = select.select([pipe], [], [], max(0.0, deadline - time.monotonic()))[0]
            chunk = os.read(pipe, 1 << 16) if ready else b""
            if not chunk:
                return None
            self._received += chunk
        line, self._received = self._received, b""
        report: Report = json.loads(line.decode("ascii"))
        return report
