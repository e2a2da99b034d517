"""A simulated sinfo, squeue and scontrol, which keep the cluster in one JSON file.

Run as `slurm.py STATE_FILE TOOL ARGUMENTS…`.
"""

import fcntl
import json
import sys
import time
from pathlib import Path
from typing import Any

from gputui.core.hostlist import expand

Cluster = dict[str, Any]

#: How long a simulated node takes to boot.
BOOT_S = 3
_CONFIG = "PrivateData = none\nRebootProgram = /simulated/reboot\nResumeTimeout = 600 sec\n"


def _listing(rows: list[dict[str, str]], arguments: list[str]) -> str:
    fields = [field.split(":") for field in arguments[arguments.index("-O") + 1].split(",")]
    return "".join("".join(row.get(name, "") + end for name, end in fields) + "\n" for row in rows)


def _update(cluster: Cluster, arguments: list[str]) -> None:
    given = dict(argument.split("=", 1) for argument in arguments[1:])
    nodes = {node["NodeList"]: node for node in cluster["sinfo"]}
    for name in expand(given["NodeName"]):
        if name not in nodes:
            sys.exit("slurm_update error: Invalid node name specified")
        base = nodes[name]["StateComplete"].removesuffix("+drain")
        draining = given["State"] == "DRAIN"
        nodes[name] |= {
            "StateComplete": base + "+drain" * draining,
            "Reason": given.get("Reason", "none"),
            "User": "root" if draining else "Unknown",
        }


def _requeue(cluster: Cluster, job_id: str) -> None:
    """The job then waits in the queue for good."""
    job = next((job for job in cluster["squeue"] if job["JobID"] == job_id), None)
    if job is None:
        sys.exit("scontrol: error: Invalid job id specified")
    cluster["squeue"].remove(job)
    freed = set(expand(job["NodeList"]))
    for node in cluster["sinfo"]:
        if node["NodeList"] in freed:
            node["StateComplete"] = node["StateComplete"].replace("allocated", "idle")


def _change(state_file: Path, arguments: list[str]) -> None:
    with state_file.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cluster = json.loads(state_file.read_text())
        match arguments:
            case ["requeue", job_id]:
                _requeue(cluster, job_id)
            case ["reboot", name]:  # the demo's server sees this, and plays the reboot
                cluster["reboots"].setdefault(name, []).append(time.time())
            case ["update", *_]:
                _update(cluster, arguments)
            case _:
                sys.exit("scontrol: error: this Slurm is simulated, and cannot do that")
        draft = state_file.with_suffix(".new")
        draft.write_text(json.dumps(cluster))
        draft.replace(state_file)


def main(state_file: Path, tool: str, arguments: list[str]) -> None:
    cluster = json.loads(state_file.read_text())
    if arguments == ["show", "config"]:
        sys.stdout.write(_CONFIG)
    elif tool == "scontrol" and "show" in arguments:
        pass  # sinfo lists every node, and no reboot sets a next state
    elif "PD" in arguments:
        pass  # no job is pending
    elif tool == "scontrol":
        _change(state_file, arguments)
    elif "-j" in arguments:  # it has forgotten the jobs that ended, which the database holds
        sys.exit("slurm_load_jobs error: Invalid job id specified")
    else:
        for node in cluster["sinfo"]:
            if time.time() < cluster["reboots"].get(node["NodeList"], [0])[-1] + BOOT_S:
                node["StateComplete"] += "+reboot_issued"
        sys.stdout.buffer.write(_listing(cluster[tool], arguments).encode())


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
