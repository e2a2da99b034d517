"""The command line for the system's ssh, with prompts and forwarding turned off."""

import shlex
from collections.abc import Mapping, Sequence

from gputui.fleet.messages import SshSettings
from gputui.fleet.ssh.config import Route, destination
from gputui.fleet.ssh.connector import connect_within_s

# An inner hop must time out first, or the hop behind it would be blamed.
_LONGER_EACH_HOP_S = 5
_OPTIONS = {
    "BatchMode": "yes",
    "StrictHostKeyChecking": "yes",
    "NoHostAuthenticationForLocalhost": "no",
    "UpdateHostKeys": "no",
    "CheckHostIP": "no",
    "ControlMaster": "no",  # uses the operator's master, and starts none that would outlive us
    "ClearAllForwardings": "yes",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "Tunnel": "no",
    "PermitLocalCommand": "no",
    "RemoteCommand": "none",
    "ServerAliveInterval": "10",
    "ServerAliveCountMax": "2",
    "LogLevel": "INFO",
}


def command(
    hops: Sequence[Route],
    logs: Sequence[str],
    settings: SshSettings,
    overrides: Mapping[str, str] | None = None,
    onward: Route | None = None,
) -> list[str]:
    """Reaches the last of `hops` through the others. Each hop's ssh writes to its own log."""
    *ahead, route = hops
    known_hosts = (*route.user_known_hosts, settings.own_known_hosts)
    options = _OPTIONS | {
        "ConnectTimeout": str(connect_timeout_s(hops)),
        "UserKnownHostsFile": " ".join(map(_as_path, known_hosts)),
    }
    options |= route.policy.session_overrides
    if route.delegates_credentials:  # an ssh built without GSSAPI would not know the option
        options["GSSAPIDelegateCredentials"] = "no"
    if ahead:
        # ProxyJump would pass none of these options on to the jump host's ssh.
        jump = command(ahead, logs[:-1], settings, onward=route)
        options["ProxyCommand"] = shlex.join(jump).replace("%", "%%")
    if route.control_path:  # as resolved, since its %C may take in the ProxyJump that we replace
        options["ControlPath"] = _as_path(route.control_path)
    return [
        *("ssh", "-T", "-E", logs[-1]),
        *(["-F", settings.config_file] if settings.config_file else []),
        *(f"-o{key}={value}" for key, value in {**options, **(overrides or {})}.items()),
        *(["-W", f"[{onward.hostname}]:{onward.port}"] if onward else []),
        *("--", destination(route.name)),
    ]


def connect_timeout_s(hops: Sequence[Route]) -> int:
    return max(map(connect_within_s, hops)) + _LONGER_EACH_HOP_S * (len(hops) - 1)


def key_fetching(into: str) -> dict[str, str]:
    """Options that make ssh record a host's key without offering any credential."""
    return {
        "StrictHostKeyChecking": "accept-new",
        "UserKnownHostsFile": into,
        "GlobalKnownHostsFile": "/dev/null",
        "VerifyHostKeyDNS": "no",
        "PreferredAuthentications": "none",
        "ControlPath": "none",
    }


def _as_path(path: str) -> str:
    return '"' + path.replace("%", "%%").replace('"', '\\"') + '"'


# Released names.
patience_s = connect_timeout_s
