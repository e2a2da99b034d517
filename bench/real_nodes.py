"""A throwaway OpenSSH server, whose nodes run the real agent on the C stand-in for NVML."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

_SUPPORT = Path(__file__).parents[1] / "tests/support"
_GPU_IS_LOST = 15
_DOUBLE_BIT_ERROR = 48


class RealNode:
    """Its 8 GPUs and its kernel log are files. /proc and /sys are this machine's."""

    def __init__(self, folder: Path) -> None:
        self.name = folder.name
        self._folder = folder
        (folder / "root/dev").mkdir(parents=True)
        (folder / "root/dev/kmsg").touch()
        for shared in ("proc", "sys"):
            (folder / "root" / shared).symlink_to(f"/{shared}")

    def raise_xid(self) -> None:
        self._set("3.xid", _DOUBLE_BIT_ERROR)

    def lose_gpu(self) -> None:
        self._set("3.error", _GPU_IS_LOST)

    def agent(self) -> list[psutil.Process]:
        """The agent and its sampler."""
        sampler = psutil.Process(int((self._folder / "holders").read_text().split()[-1]))
        return [psutil.Process(sampler.ppid()), sampler]

    def _set(self, name: str, value: int) -> None:
        (self._folder / "draft").write_text(str(value))
        (self._folder / "draft").replace(self._folder / name)


class Server:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        #: By it, any name reaches this server.
        self.ssh_config = folder / "ssh_config"

    def provide(self, program: str, script: str) -> None:
        """Puts a shell script on the PATH of every login."""
        (self.folder / "bin" / program).write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / "bin" / program).chmod(0o755)

    def add_nodes(self, count: int) -> tuple[list[RealNode], Path]:
        """The nodes, and an ssh_config that speaks of them alone."""
        source, library = _SUPPORT / "nvml_stand_in.c", self.folder / "libnvidia-ml.so.1"
        subprocess.run(["cc", "-shared", "-fPIC", "-w", "-o", library, source], check=True)
        home = f"{self.folder}/nodes/$TEST_NODE"
        self.provide(
            "python3",
            f"STAND_IN_DIR={home} GPUTUI_HOST_ROOT={home}/root LD_LIBRARY_PATH={self.folder} "
            f'exec {sys.executable} "$@"',
        )
        nodes = [RealNode(self.folder / f"nodes/agent{n + 1}") for n in range(count)]
        config = self.folder / "nodes_config"
        config.write_text(
            "".join(f"Host {node.name}\n  SetEnv TEST_NODE={node.name}\n" for node in nodes)
            + f"Host agent*\n  Include {self.ssh_config}\n"
        )
        return nodes, config


@contextlib.contextmanager
def sshd() -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix="gputui-bench-") as folder:
        script = ["bash", str(_SUPPORT / "sshd-up.sh"), folder]
        try:
            subprocess.run([*script, "start"], check=True, stdout=subprocess.DEVNULL)
            yield Server(Path(folder))
        finally:
            subprocess.run([*script, "stop"], check=True)
