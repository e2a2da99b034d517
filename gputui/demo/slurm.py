"""A simulated sinfo, squeue and scontrol, which keep the cluster in one JSON file.

Run as `slurm.py STATE_FILE TOOL ARGUMENTS…`.
"""

import json
import sys
from pathlib import Path
from typing import Any

from gputui.core.hostlist import expand

Cluster = dict[str, Any]

_CONFIG = "PrivateData = none\nRebootProgram = /sbin/reboot\nResumeTimeout = 600 sec\n"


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


def main(state_file: Path, tool: str, arguments: list[str]) -> None:
    cluster = json.loads(state_file.read_text())
    if arguments == ["show", "config"]:
        sys.stdout.write(_CONFIG)
    elif tool == "scontrol" and "show" in arguments:
        pass  # sinfo lists every node, and no reboot sets a next state
    elif "PD" in arguments:
        pass  # no job is pending
    elif tool == "scontrol":
        _update(cluster, arguments)
        draft = state_file.with_suffix(".new")
        draft.write_text(json.dumps(cluster))
        draft.replace(state_file)
    elif "-j" in arguments:  # it has forgotten the jobs that ended, which the database holds
        sys.exit("slurm_load_jobs error: Invalid job id specified")
    else:
        sys.stdout.buffer.write(_listing(cluster[tool], arguments).encode())


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
