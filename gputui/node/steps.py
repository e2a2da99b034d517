"""Answers one request about a run's steps on this node: run one, cancel one, or clean up.

A step's folder is claimed by `mkdir`, so asking twice never runs it twice. Whoever runs the step
holds a lock on that folder, which shows whether the step is still running.
"""

import contextlib
import fcntl
import json
import os
import select
import shutil
import sys
import time
from typing import Any, Dict, Iterator, Optional

from .agent import Agent
from .boot import read_boot
from .capture import capture
from .evidence import collect
from .files import Files
from .hardware_watch import HardwareWatch
from .job_log import read_logs
from .reset import await_release, reset
from .sampler import Sampler
from .stacks import dump_stacks
from .step_marks import mark_step, seconds_left
from .supervisor import CANCEL, RESULT, supervise
from .wire import MARKER, WORKLOADS

Message = Dict[str, Any]

_CLEAN_WITHIN_S = 45.0
#: The requests that belong to no run.
_QUERIES = {"boot": read_boot, "collect": collect, "log": read_logs, "stacks": dump_stacks}
_RESET_STEPS = {"await-release": await_release, "reset": reset}


def main(sources: Dict[str, str]) -> None:
    request = json.loads(sys.stdin.buffer.readline().decode("utf-8"))
    if request["op"] == "capture":
        answer = capture(request["ignored_adapters"])
    elif request["op"] in _QUERIES:
        answer = _QUERIES[request["op"]](request)
    elif request["op"] in _RESET_STEPS:
        answer = _RESET_STEPS[request["op"]](request, sources)
    else:
        answer = _answer(request, sources)
    sys.stdout.buffer.write(b"\n" + MARKER + json.dumps(answer).encode("ascii"))


def _answer(request: Message, sources: Dict[str, str]) -> Message:
    try:
        folder = _run_folder(request)
        return {"attend": _start_and_wait, "cancel": _cancel, "clean": _clean}[request["op"]](
            request, folder, sources
        )
    except OSError as error:
        return _lost("cannot use {} on the node: {}".format(request["work_dir"], error.strerror))


def _run_folder(request: Message) -> str:
    home = os.path.join(os.path.expanduser(request["work_dir"]), f"gputui-{os.getuid()}")
    os.makedirs(home, mode=0o700, exist_ok=True)
    if os.lstat(home).st_uid != os.getuid():  # we run what is in there
        raise PermissionError(0, f"{home} belongs to another user")
    folder = os.path.join(home, request["run"])
    os.makedirs(folder, exist_ok=True)
    return folder


def _start_and_wait(request: Message, run_folder: str, sources: Dict[str, str]) -> Message:
    folder = os.path.join(run_folder, request["step"])
    with _locked(run_folder) as run_lock, contextlib.suppress(FileExistsError):
        os.mkdir(folder)
        _launch(request["spec"], folder, sources, run_lock)
    give_up_at = time.monotonic() + request["wait_s"]
    while _is_running(folder):
        if select.select([0], [], [], 0.1)[0] or time.monotonic() > give_up_at:
            return {"ended": None}
    try:
        with open(os.path.join(folder, RESULT)) as file:
            result: Message = json.load(file)
    except (OSError, ValueError):
        if os.statvfs(folder).f_bavail == 0:
            return _lost("{} on the node is full".format(request["work_dir"]))
        return _lost("the step died with no result: the node rebooted, or it was killed")
    return result


def _launch(spec: Message, folder: str, sources: Dict[str, str], run_lock: int) -> None:
    os.mkdir(os.path.join(folder, WORKLOADS))
    for name, source in sources.items():
        if name.startswith(WORKLOADS + "/"):
            with open(os.path.join(folder, name), "w", encoding="utf-8") as file:
                file.write(source)
    run = os.path.basename(os.path.dirname(folder))
    # The child keeps this lock and this mark for as long as it lives.
    with _locked(folder), mark_step(run, spec["deadline_s"]):
        if os.fork() == 0:
            try:
                os.close(run_lock)
                os.setsid()
                os.chdir(folder)
                for descriptor in (0, 1, 2):
                    os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
                supervise(spec, sources)
            finally:
                os._exit(0)


def _cancel(request: Message, run_folder: str, sources: Dict[str, str]) -> Message:
    with contextlib.suppress(FileNotFoundError):
        open(os.path.join(run_folder, request["step"], CANCEL), "w").close()
    return {"ended": "cancelled"}


def _clean(request: Message, run_folder: str, sources: Dict[str, str]) -> Message:
    with _locked(run_folder):
        os.close(os.open(os.path.join(run_folder, CANCEL), os.O_CREAT))
        give_up_at = time.monotonic() + _CLEAN_WITHIN_S
        steps = [os.path.join(run_folder, name) for name in os.listdir(run_folder)]
        while any(map(_is_running, steps)):
            if time.monotonic() > give_up_at:
                return _lost("a process is stuck in the kernel, and would not end")
            time.sleep(0.1)
        shutil.rmtree(run_folder, ignore_errors=True)
    running = _still_running(request, sources) if request.get("owner") else None
    return _lost(running) if running else {"ended": "cancelled"}


def _still_running(request: Message, sources: Dict[str, str]) -> Optional[str]:
    """What may be left of a run that another account started, and that this one cannot end."""
    left_s = seconds_left(request["run"])
    if left_s is not None:
        return "a step of {} is still running, for {:.0f} s at most".format(
            request["owner"], left_s
        )
    if not request["needs_idle_gpus"]:
        return None
    # An older gputui does not mark its steps.
    with contextlib.closing(Agent(Files.of_this_host(), Sampler(sources), [])) as agent:
        return HardwareWatch(agent).busy_with


@contextlib.contextmanager
def _locked(path: str, how: int = fcntl.LOCK_EX) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield descriptor
    finally:
        os.close(descriptor)


def _is_running(folder: str) -> bool:
    try:
        with _locked(folder, fcntl.LOCK_SH | fcntl.LOCK_NB):
            return False
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False


def _lost(detail: str) -> Message:
    return {"ended": "lost", "detail": detail}
