"""Sets the demo up in a temporary folder: keys, an ssh_config, Slurm's commands and a config."""

import contextlib
import json
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from gputui.actions.site import Site
from gputui.core import hostlist
from gputui.core.config import (
    CheckSettings,
    Config,
    FleetSettings,
    SchedulerSettings,
    StoreSettings,
)
from gputui.core.errors import GputuiError
from gputui.core.settings.recovery import RecoverySettings
from gputui.core.text import DAY_S
from gputui.demo.builds import BUILDS
from gputui.demo.job_answers import ended_jobs
from gputui.demo.past import amd_periods, simulated_past
from gputui.demo.past_checks import AMD_POOLS, CAPACITY, record_checks, record_gpu_checks
from gputui.demo.past_telemetry import record_events, record_replays
from gputui.demo.past_usage import simulated_usage
from gputui.demo.plan import SimulatedPlan, simulated_plan
from gputui.demo.scenario import GPUS, NodePlan, plan_amd_nodes, plan_fleet
from gputui.diagnosis.jobs.model import Bottleneck
from gputui.store.records import JobInterval

SERVER_MODULE = "gputui.demo.server"


@contextlib.contextmanager
def simulated_site(
    size: int, *, read_only: bool = False, replays_after_s: float = 0, amd_nodes: int = 0
) -> Iterator[Site]:
    """Yields the simulated site: `size` nodes of H100s, and `amd_nodes` of MI300Xs.

    Past use and replays of past faults are the slowest to generate, so `replays_after_s` can put
    them off until after the first frame.
    """
    scaled, amd = plan_fleet(size), plan_amd_nodes(amd_nodes)
    fleet, plan = scaled + amd, simulated_plan(scaled, time.time(), amd)
    with (
        tempfile.TemporaryDirectory(prefix="gputui-demo-", ignore_cleanup_errors=True) as name,
        socket.create_server(("127.0.0.1", 0), backlog=1024) as listener,
        socket.socket() as refuser,
    ):
        folder = Path(name)
        refuser.bind(("127.0.0.1", 0))  # bound but not listening: a node that is down
        _write_ssh_files(folder, fleet, listener.getsockname()[1], refuser.getsockname()[1])
        _write_slurm(folder, fleet)
        with (
            subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    SERVER_MODULE,
                    name,
                    str(size),
                    str(listener.fileno()),
                    str(amd_nodes),
                ],
                stdin=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            ),
            contextlib.closing(Site(_config(folder, fleet, plan), read_only)) as site,
        ):
            site.store.jobs.add(_yesterday(fleet))
            plan.record(site.store)
            periods, faults = simulated_past(scaled, time.time())
            with site.store.audited([]):
                site.store.inventory.insert(periods + amd_periods(amd, time.time()))
                site.store.faults.insert(faults, "import")
                site.store.job_records.insert(ended_jobs(fleet, time.time()), time.time())
            record_events(site.store, faults, time.time())
            record_checks(site.store, scaled, time.time())
            record_gpu_checks(site.store, amd, time.time())

            def record_slow_parts() -> None:
                site.store.usage.add(list(simulated_usage(fleet, time.time())), time.time())
                record_replays(site.store, periods, faults)
                periods.clear()  # one for each GPU, which would stay until the demo ends

            replays = threading.Timer(replays_after_s, record_slow_parts)
            replays.start()
            try:
                if not replays_after_s:
                    replays.join()
                yield site
            finally:
                replays.cancel()
                replays.join()


def _yesterday(fleet: list[NodePlan]) -> Iterator[JobInterval]:
    then = time.time() - DAY_S
    for job, gpus in {node.place.job: node.place.world for node in fleet if node.place}.items():
        if job.loop and (step_s := job.loop.yesterday_s):
            stalls = (job.loop.dataloader_s / step_s, job.loop.copy_s / step_s)
            yield JobInterval(
                job.id,
                job.name,
                job.user,
                then - 1800,
                then,
                gpus,
                Bottleneck.COMPUTE,
                step_s,
                *stalls,
            )


def _config(folder: Path, fleet: list[NodePlan], plan: SimulatedPlan) -> Config:
    racks = defaultdict(list)
    for node in fleet:
        racks[node.rack].append(node.name)
    models = {BUILDS[node.vendor].model for node in fleet}
    pools = CAPACITY.pools | {model: pool for model, pool in AMD_POOLS.items() if model in models}
    return Config(
        fleet=FleetSettings(name="SIMULATED", ssh_config=folder / "ssh_config"),
        scheduler=SchedulerSettings(kind="slurm", bin_dir=folder / "bin"),
        store=StoreSettings(path=folder / "gputui.db", minutes_days=365),
        checks=CheckSettings(shared_dir="/simulated"),
        # The server runs no command, and with no reboot_command the simulated Slurm is asked.
        recovery=RecoverySettings(
            reset_command=["/simulated/nvidia-smi", "-r", "-i"],
            reset_commands={"amd": ["/simulated/amd-smi", "reset", "-G", "-g"]},
        ),
        capacity=CAPACITY.model_copy(update={"pools": pools}),
        racks=dict(racks),
        plan=plan.settings,
        tranches=plan.tranches,
    )


def _write_ssh_files(folder: Path, fleet: list[NodePlan], port: int, dead_port: int) -> None:
    for key in ("host_key", "client_key"):
        try:
            subprocess.run(
                ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "demo", "-f", folder / key],
                check=True,
                capture_output=True,
            )
        except (OSError, subprocess.CalledProcessError):
            raise GputuiError("The demo needs ssh-keygen. Install the OpenSSH client.") from None
    (folder / "known_hosts").write_text(
        f"[127.0.0.1]:{port} {(folder / 'host_key.pub').read_text()}"
    )
    # The server tells its nodes apart by the name that logs in.
    hosts = "".join(
        f"Host {node.name}\n  User {node.name}\n"
        + f"  Port {dead_port}\n" * any(fault.kind == "unreachable" for fault in node.faults)
        for node in fleet
    )
    (folder / "ssh_config").write_text(
        f"""{hosts}Host *
  HostName 127.0.0.1
  Port {port}
  IdentityFile "{folder}/client_key"
  IdentitiesOnly yes
  IdentityAgent none
  UserKnownHostsFile "{folder}/known_hosts"
  GlobalKnownHostsFile /dev/null
  BatchMode yes
"""
    )


def _write_slurm(folder: Path, fleet: list[NodePlan]) -> None:
    nodes = [
        {
            **dict.fromkeys(("NodeList", "NodeHost", "NodeAddr"), node.name),
            "StateComplete": ("allocated" if node.job else "idle") + "+drain" * bool(node.drain),
            "Gres": f"gpu:{BUILDS[node.vendor].gres}:{GPUS}",
            "User": node.drain.by if node.drain else "Unknown",
            "Reason": node.drain.reason if node.drain else "none",
        }
        for node in fleet
    ]
    jobs = [
        {
            **dict.fromkeys(("JobID", "JobArrayID"), job.id),
            "BatchFlag": "1",
            "Requeue": "1",
            "RestartCnt": "0",
            "StartTime": "N/A",
            "UserName": job.user,
            "State": "RUNNING",
            "NodeList": hostlist.compress(node.name for node in fleet if node.job == job),
            "Name": job.name,
        }
        for job in dict.fromkeys(node.job for node in fleet)
        if job is not None
    ]
    state = folder / "slurm.json"
    state.write_text(json.dumps({"sinfo": nodes, "squeue": jobs, "reboots": {}}))
    (folder / "bin").mkdir()
    for tool in ("sinfo", "squeue", "scontrol"):
        command = shlex.join([sys.executable, "-P", "-m", "gputui.demo.slurm", str(state), tool])
        (folder / "bin" / tool).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / "bin" / tool).chmod(0o700)
