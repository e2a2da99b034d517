"""Whether the recorder's systemd unit lets automation use sudo, and lets runs outlive a restart."""

import subprocess
from collections.abc import Mapping
from pathlib import Path

UNIT = "gputui-record.service"
# For a user other than root, systemd turns NoNewPrivileges on if any of these is set.
_IMPLY_NO_NEW_PRIVILEGES = (
    "DynamicUser",
    "LockPersonality",
    "MemoryDenyWriteExecute",
    "PrivateDevices",
    "ProtectClock",
    "ProtectHostname",
    "ProtectKernelLogs",
    "ProtectKernelModules",
    "ProtectKernelTunables",
    "RestrictAddressFamilies",
    "RestrictNamespaces",
    "RestrictRealtime",
    "RestrictSUIDSGID",
    "SystemCallArchitectures",
    "SystemCallFilter",
    "SystemCallLog",
)
_OTHERS = (
    "LoadState",
    "User",
    "NoNewPrivileges",
    "CapabilityBoundingSet",
    "KillMode",
    "PrivateTmp",
)
# "~" is an empty list of what to deny. An old systemd cannot print some lists.
_UNSET = ("", "no", "~", "[unprintable]")


def properties() -> dict[str, str] | None:
    """As they apply, with every drop-in. None if this host has no such unit."""
    names = ",".join((*_OTHERS, *_IMPLY_NO_NEW_PRIVILEGES))
    try:
        shown = subprocess.run(
            ["systemctl", "show", f"--property={names}", UNIT],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=10,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = dict(line.partition("=")[::2] for line in shown.splitlines())
    return found if found.get("LoadState") == "loaded" else None


def problems(unit: Mapping[str, str]) -> list[str]:
    """Each follows the unit's name in a sentence."""
    blocking = []
    if unit.get("User", "") not in ("", "root", "0"):
        names = ("NoNewPrivileges", *_IMPLY_NO_NEW_PRIVILEGES)
        blocking = [name for name in names if unit.get(name, "") not in _UNSET]
        if not {"cap_setuid", "cap_setgid"} <= set(unit.get("CapabilityBoundingSet", "").split()):
            blocking.append("CapabilityBoundingSet")
    found = [f"blocks sudo ({', '.join(blocking)})"] if blocking else []
    if (kill_mode := unit.get("KillMode", "")) not in ("process", "none"):
        found.append(f"kills runs when it restarts (KillMode={kill_mode})")
    if unit.get("PrivateTmp", "") not in _UNSET:
        found.append("takes /tmp from runs when it restarts (PrivateTmp)")
    return found


def cannot_use_sudo(pid: int) -> bool:
    """Whether that process of this host has NoNewPrivs, and is not root's."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    except OSError:
        return False
    status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    return status.get("NoNewPrivs") == ["1"] and status["Uid"][1] != "0"
