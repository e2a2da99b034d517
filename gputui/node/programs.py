"""Runs the programs whose output `collect` stores."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import tempfile
import time
from typing import List, NamedTuple, Optional, Tuple

from .files import Files

_GRACE_S = 2.0
_OFF_THE_PATH = ("/usr/sbin", "/sbin", "/opt/rocm/bin")


class Item(NamedTuple):
    content: bytes = b""
    origin: str = ""
    problem: str = ""


class Programs:
    """Runs each program in its own temporary folder, with limits on time and output size."""

    def __init__(self, files: Files, within_s: float, max_bytes: int) -> None:
        others = [files.root + folder for folder in _OFF_THE_PATH]
        self._path = os.pathsep.join([os.environ.get("PATH", os.defpath), *others])
        self.within_s = within_s
        self._max_bytes = max_bytes

    def has(self, program: str) -> bool:
        return shutil.which(program, path=self._path) is not None

    def as_root(self, argv: List[str], writes: str = "") -> Item:
        """Runs it through sudo if that needs no password, and otherwise as this user."""
        program, refusal = shutil.which(argv[0], path=self._path), "there is no sudo"
        if program is None:
            return self.run(argv, writes)
        if shutil.which("sudo", path=self._path):
            # Check first, since sudo reports each attempt that it refuses.
            refusal = "sudo does not allow it without a password"
            if not self.run(["sudo", "-n", "-l", program, *argv[1:]]).problem:
                item = self.run(["sudo", "-n", program, *argv[1:]], writes)
                if "sudo: " not in item.problem:
                    return item
        item = self.run(argv, writes)
        return item._replace(problem=item.problem and f"{item.problem} ({refusal})")

    def run(self, argv: List[str], writes: str = "") -> Item:
        """Returns its output or, with `writes`, the file of that name that it creates."""
        program, origin = shutil.which(argv[0], path=self._path), " ".join(argv)
        if program is None:
            return Item(problem=f"{argv[0]} is not installed, or not on the PATH")
        try:
            with tempfile.TemporaryDirectory(prefix="gputui-collect-") as folder:
                status, problem = self._run_limited([program, *argv[1:]], folder)
                message = self._read(folder, "output")
                content = self._read(folder, writes + ".gz", writes) if writes else message
        except OSError as error:
            return Item(origin=origin, problem=f"it could not be run or read: {error.strerror}")
        if len(content) > self._max_bytes:
            content, problem = content[: self._max_bytes], problem or self._too_large
        elif not problem and (status or not content):
            lines = message.decode("utf-8", "replace").strip().splitlines() or ["no output"]
            problem = f"it ended with status {status}: {lines[-1].strip()[:200]}"
            # nvidia-smi exits with an error if one GPU is lost, but still reports the others.
            content = content if writes or len(lines) > 10 else b""
        return Item(content, origin, problem)

    @property
    def _too_large(self) -> str:
        return f"it was cut at {self._max_bytes / (1 << 20):.3g} MiB"

    def _run_limited(self, argv: List[str], folder: str) -> Tuple[Optional[int], str]:
        with open(os.path.join(folder, "output"), "wb") as output:
            process = subprocess.Popen(
                argv,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        give_up_at, problem = time.monotonic() + self.within_s, ""
        try:
            while not problem and process.poll() is None:
                if select.select([0], [], [], 0.02)[0]:
                    raise SystemExit(1)  # the bastion has gone
                if time.monotonic() > give_up_at:
                    problem = f"it did not end within {self.within_s:g} s"
                elif _largest_file(folder) > self._max_bytes:
                    problem = self._too_large
        finally:
            _end(process)
        if process.poll() is None:
            problem += f", and could not be ended: it is process {process.pid} on the node"
        return process.returncode, problem

    def _read(self, folder: str, *names: str) -> bytes:
        for name in names:
            with contextlib.suppress(FileNotFoundError), open(
                os.path.join(folder, name), "rb"
            ) as f:
                return f.read(self._max_bytes + 1)
        return b""


def _largest_file(folder: str) -> int:
    with contextlib.suppress(FileNotFoundError):
        return max(entry.stat().st_size for entry in os.scandir(folder))
    return 0


def _end(process: "subprocess.Popen[bytes]") -> None:
    """Kills its process group.

    A process that runs as root or is stuck in the driver may survive.
    """
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(_GRACE_S)
