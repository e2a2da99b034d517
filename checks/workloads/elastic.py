"""Starts and stops this node's torchrun agents, as the elastic job reaches each phase.

An agent has one of three roles: it stays throughout, leaves after the first phase, or joins after
the second. The node whose agent stays hosts the store, since the job dies with its host.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import common, transformer
from .elastic_worker import NODES_IN_PHASE, POLL_S, open_store, phases_done

# One is for the node that leaves. The others allow for heartbeats that a busy node sends late.
_MAX_RESTARTS = 3
_STOP_TIMEOUT_S = 40


class _Agents:
    def __init__(self, given: dict[str, Any]) -> None:
        self._given = given
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, role: str) -> None:
        given, devices = self._given, self._given["roles"][role]
        # Without this, a join kills every node with DistStoreError.
        environment = {**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        if common.devices()[0].type == "cuda":
            environment.update(common.showing_only(devices))
        host = f"[{given['host']}]" if ":" in given["host"] else given["host"]
        command = [
            *(sys.executable, "-m", "torch.distributed.run"),
            f"--nnodes={min(NODES_IN_PHASE)}:{max(NODES_IN_PHASE)}",
            f"--nproc-per-node={len(devices)}",
            f"--max-restarts={_MAX_RESTARTS}",
            f"--local-addr={given['address']}",
            f"--log-dir={Path.cwd() / role}",
            "--rdzv-backend=c10d",
            "--rdzv-id=elastic",
            f"--rdzv-endpoint={host}:{given['port']}",
            "--rdzv-conf=is_host=false,last_call_timeout=2,keep_alive_interval=2",
            *("-m", f"{__package__}.elastic_worker", json.dumps(given)),
        ]
        with Path(f"{role}.log").open("wb") as log:
            self._running[role] = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def stop(self, role: str) -> None:
        agent = self._running[role]
        agent.terminate()  # on which it stops its workers
        try:
            agent.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            agent.kill()
        del self._running[role]

    def close(self) -> None:
        """Stops the agents and prints their logs.

        One that left as planned has a misleading traceback.
        """
        for role in list(self._running):
            self.stop(role)
            print(Path(f"{role}.log").read_text(errors="replace"), flush=True)

    def all_ended(self) -> bool:
        return all(agent.poll() == 0 for agent in self._running.values())

    def wait_until(self, what: str, happened: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._given["patience_s"]
        while not happened():
            for role, agent in self._running.items():
                if agent.poll():
                    raise RuntimeError(f"the agent that {role} died before {what}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self._given['patience_s']:.0f} s passed before {what}")
            time.sleep(POLL_S)


def main(given: dict[str, Any]) -> None:
    roles, agents = given["roles"], _Agents(given)
    store = open_store(given, host="stays" in roles)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        for role in ("stays", "leaves"):
            if role in roles:
                agents.start(role)
        if "stays" in roles:
            transformer.be_reproducible()
            steps = given["steps"] * len(NODES_IN_PHASE)
            common.report(losses=transformer.reference_curve(given["seed"], steps))
        agents.wait_until("the first nodes had trained", lambda: phases_done(store) >= 1)
        if "leaves" in roles:
            agents.stop("leaves")
        agents.wait_until("training resumed without a node", lambda: phases_done(store) >= 2)
        if "joins" in roles:
            agents.start("joins")
        agents.wait_until("training resumed with a new node", lambda: phases_done(store) >= 3)
        agents.wait_until("the job ended", agents.all_ended)
        store.add("gputui/ended", 1)
        if "stays" in roles:
            agents.wait_until(
                "the other nodes ended", lambda: store.add("gputui/ended", 0) == given["nodes"]
            )
    finally:
        agents.close()


if __name__ == "__main__":
    main(common.settings())
