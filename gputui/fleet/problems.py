"""Each way in which a link fails, as a cause and a fix."""

import errno
import os
import re
import socket
from collections.abc import Sequence

import msgspec

from gputui.core.model import LinkProblem
from gputui.core.text import clean, last_line
from gputui.fleet.payload import DEFAULT_PYTHON

_CHECK_THE_NODE = "Check that the node is powered, on the network and running sshd."
_NO_PYTHON = re.compile(r"not found|no such file|unknown command", re.IGNORECASE)
_OLD_PYTHON = re.compile(r"SyntaxError|Unknown option: -I")
_SET_PYTHON = (
    "Set `python` under [fleet] to a Python 3.6 or later on the node "
    "(RHEL 8 has /usr/libexec/platform-python)."
)

#: What sshd says as it hangs up at MaxAuthTries.
TOO_MANY_KEYS = "Too many authentication failures"
OPEN_A_MASTER = (
    "For a second factor, give the host a ControlPath in ssh_config and log in once by hand with "
    "`ssh -fNM HOST`."
)

UNRESOLVED = LinkProblem(
    "network",
    "the name does not resolve",
    "Check the name, give it a HostName in ssh_config, or set `connect_by` in [fleet].",
)
REVOKED = LinkProblem(
    "host-key",
    "the host key is revoked, or its certificate is not valid",
    "Ask whoever signs this site's host keys; `ssh -v` shows the certificate.",
)
NO_COMMON_ALGORITHM = LinkProblem(
    "network",
    "no algorithm in common with the server",
    "Compare Ciphers, MACs, KexAlgorithms and HostKeyAlgorithms in `ssh -G` with the server's.",
)
NO_JOB_HERE = LinkProblem(
    "login",
    "pam_slurm_adopt admits only users with a job here",
    "The node is not down. Have operators exempted from pam_slurm_adopt with pam_access.",
)
TIMED_OUT = LinkProblem("network", "timed out", _CHECK_THE_NODE)
STALLED = LinkProblem("stream", "the stream stalled", _CHECK_THE_NODE)
GARBLED = LinkProblem(
    "stream",
    "the node sends output that is not the agent's",
    "Find what prints on this node's SSH sessions: a start-up file or a forced command.",
)


class LinkError(Exception):
    def __init__(self, problem: LinkProblem) -> None:
        super().__init__(problem.cause)
        self.problem = problem

    def at_jump_host(self, name: str) -> "LinkError":
        if is_at_jump_host(self.problem):
            return self
        return LinkError(
            msgspec.structs.replace(
                self.problem,
                cause=f"jump host {name}: {self.problem.cause}",
                mend=self.problem.mend.replace("the node", "the jump host"),
                jump_host=name,
            )
        )


def is_at_jump_host(problem: LinkProblem) -> bool:
    return problem.jump_host is not None


def network_problem(cause: str) -> LinkProblem:
    return LinkProblem("network", clean(cause, 120), _CHECK_THE_NODE)


def unsupported_problem(option: str) -> LinkProblem:
    cause = f"the built-in SSH client cannot honour {option}"
    return LinkProblem("ssh-config", cause, 'Leave `transport` at "auto", or set it to "ssh".')


def short_key_problem(min_bits: int) -> LinkProblem:
    cause = f"the RSA host key has fewer than {min_bits} bits"
    return LinkProblem("host-key", cause, "Give the node a new key, or lower RequiredRSASize.")


def login_problem(user: str, offered: Sequence[str] = ()) -> LinkProblem:
    """A refused login. `offered` are the methods that the server would still accept, if known."""
    cause = f"login refused for {user}"
    if offered and "publickey" not in offered:
        kerberos = any(method.startswith("gssapi") for method in offered)
        return LinkProblem(
            "login",
            f"{cause}: the server asks for {clean(' or '.join(offered), 120)}",
            "For Kerberos, run `kinit` and set GSSAPIAuthentication in ssh_config. " * kerberos
            + OPEN_A_MASTER,
        )
    return LinkProblem(
        "login",
        cause,
        "Load your key with ssh-add, or set User and IdentityFile in ssh_config. "
        "gputui never asks for a password or a passphrase.",
    )


def connection_problem(error: Exception, user: str = "", banner: str = "") -> LinkProblem:
    import asyncssh  # the UI's process resolves routes, and never loads it

    if "pam_slurm_adopt" in banner:
        return NO_JOB_HERE
    if isinstance(error, asyncssh.PermissionDenied) or TOO_MANY_KEYS in str(error):
        return login_problem(user)
    match error:
        case asyncssh.KeyExchangeFailed() if "No matching" in error.reason:
            return NO_COMMON_ALGORITHM
        case socket.gaierror():
            return UNRESOLVED
        case TimeoutError():
            return TIMED_OUT
        case OSError(errno=errno.EMFILE):
            return LinkProblem(
                "network", "out of open files on this host", "Raise `ulimit -Hn` on this host."
            )
        case OSError(errno=int(code)):
            return network_problem(os.strerror(code).lower())
        case asyncssh.Error():
            return network_problem(error.reason.lower())
    return network_problem(str(error) or type(error).__name__)


def launch_problem(python: str | None, status: int | None, output: bytes) -> LinkProblem:
    """Why the agent did not start."""
    python = python or DEFAULT_PYTHON
    text = output.decode(errors="replace")
    message = last_line(output)
    if status == 127 or (status and _NO_PYTHON.search(text) and python in text):
        return LinkProblem("python", f"{python} is not on the node", _SET_PYTHON)
    if _OLD_PYTHON.search(text):
        return LinkProblem("python", f"{python} is older than 3.6", _SET_PYTHON)
    return LinkProblem(
        "python",
        "the agent did not start" + (f": {message}" if message else ""),
        f"Check that `ssh NODE {python} -V` answers, and that no start-up file reads stdin.",
    )


def ended_problem(status: int | None, errors: bytes) -> LinkProblem:
    if status is None:
        return LinkProblem("network", "connection lost", _CHECK_THE_NODE)
    message = last_line(errors) if status > 0 else ""
    return LinkProblem(
        "stream",
        "the agent ended" + (f": {message}" if message else ""),
        "gputui starts it again. If this repeats, look for what ends your processes on the node.",
    )
