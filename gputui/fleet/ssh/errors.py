"""Turns the log of a failed system ssh into the same problems that the built-in client reports."""

import re
from collections.abc import Sequence

from gputui.core.model import LinkProblem
from gputui.core.text import clean, last_line
from gputui.fleet import problems
from gputui.fleet.ssh.config import Route

#: ssh does not show the key. The caller must fetch it to give a better message.
UNVERIFIED = LinkProblem("host-key", "the host key is not verified", "See what `ssh -v` says.")

_NOT_FORWARDED = re.compile(
    r"open failed: (?:connect failed: )?(.+)|Stdio forwarding request failed"
)
_NOT_CONNECTED = re.compile(r"connect to host \S+ port \d+: (.+)")
_DENIED = re.compile(r"Permission denied \(([\w,@.-]*)\)|Too many authentication failures")
_DROPPED = re.compile(r"Connection (?:closed|reset) by|_exchange_identification: ")


def failure(hops: Sequence[Route], logs: Sequence[str], errors: bytes) -> tuple[int, LinkProblem]:
    """Which hop failed, and how.

    `errors` holds the servers' banners and a ProxyCommand's output.
    """
    for index, (route, log) in enumerate(zip(hops, logs, strict=True)):
        if index + 1 < len(hops) and (found := _NOT_FORWARDED.search(log)):
            return index + 1, _unreached(found[1] or "the jump host cannot reach it")
        if problem := _in_handshake(route, log) or _recognised(route, log, errors):
            return index, problem
        if _DROPPED.search(log):
            message = last_line("".join(logs[:index]).encode())
            return index, problems.network_problem(
                "connection lost" + (f"; on the way, ssh said: {message}" if message else "")
            )
    message = last_line(logs[-1].encode()) or last_line(errors) or "ssh failed with no message"
    return len(hops) - 1, problems.network_problem(message)


def _in_handshake(route: Route, log: str) -> LinkProblem | None:
    if "Bad server host key: Invalid key length" in log:
        return problems.short_key_problem(route.policy.min_rsa_bits)
    if "REVOKED HOST KEY" in log or "revoked by file" in log:
        return problems.REVOKED
    if "in revoked keys file" in log:
        fix = "ssh refuses every host until that file can be read. Fix it, or its path."
        return LinkProblem("ssh-config", "the RevokedHostKeys file cannot be read", fix)
    if "Unable to negotiate" in log:
        return problems.NO_COMMON_ALGORITHM
    if "Host key verification failed" in log:
        return UNVERIFIED
    return None


def _recognised(route: Route, log: str, errors: bytes) -> LinkProblem | None:
    denied, dropped = _DENIED.search(log), _DROPPED.search(log)
    if (denied or dropped) and b"pam_slurm_adopt" in errors:
        return problems.NO_JOB_HERE
    if denied:
        offered = denied[1].split(",") if denied[1] else []
        return problems.login_problem(route.user, offered)
    if "Could not resolve hostname" in log:
        return problems.UNRESOLVED
    if found := _NOT_CONNECTED.search(log):
        return _unreached(found[1])
    if "timed out" in log:
        return problems.TIMED_OUT
    if dropped and route.proxy_command and (message := last_line(errors)):
        fix = "Run that ProxyCommand by hand: it may want a login of its own first."
        return LinkProblem("network", f"ProxyCommand failed: {clean(message, 120)}", fix)
    return None


def _unreached(reason: str) -> LinkProblem:
    if "timed out" in reason:
        return problems.TIMED_OUT
    if re.search(r"not known|name resolution", reason):
        return problems.UNRESOLVED
    return problems.network_problem(reason.strip().lower())
