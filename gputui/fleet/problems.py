"""Each way in which a link fails, as a cause and a mend."""

import errno
import os
import re
import socket

import asyncssh
import msgspec

from gputui.fleet.payload import DEFAULT_PYTHON
from gputui.model import LinkProblem
from gputui.text import clean, last_line

_CHECK_THE_NODE = "Check that the node is powered, on the network and running sshd."
_NO_PYTHON = re.compile(r"not found|no such file|unknown command", re.IGNORECASE)
_OLD_PYTHON = re.compile(r"SyntaxError|Unknown option: -I")
_SET_PYTHON = (
    "Set `python` under [fleet] to a Python 3.6 or later on the node "
    "(RHEL 8 has /usr/libexec/platform-python)."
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
        if self.problem.cause.startswith("jump host "):
            return self
        return LinkError(
            msgspec.structs.replace(
                self.problem,
                cause=f"jump host {name}: {self.problem.cause}",
                mend=self.problem.mend.replace("the node", "the jump host"),
            )
        )


def connection_problem(error: Exception, user: str = "", banner: str = "") -> LinkProblem:
    if "pam_slurm_adopt" in banner:
        return LinkProblem(
            "login",
            "pam_slurm_adopt admits only users with a job here",
            "The node is not down. Have operators exempted from pam_slurm_adopt with pam_access.",
        )
    match error:
        case asyncssh.PermissionDenied():
            return LinkProblem(
                "login",
                f"login refused for {user}",
                "Load your key with ssh-add, or set User and IdentityFile in ssh_config. "
                "gputui never asks for a password or a passphrase.",
            )
        case socket.gaierror():
            return LinkProblem(
                "network",
                "the name does not resolve",
                "Check the name, give it a HostName in ssh_config, or set `connect_by` in [fleet].",
            )
        case TimeoutError():
            return TIMED_OUT
        case OSError(errno=errno.EMFILE):
            return LinkProblem(
                "network", "out of open files on this host", "Raise `ulimit -Hn` on this host."
            )
        case OSError(errno=int(code)):
            return LinkProblem("network", os.strerror(code).lower(), _CHECK_THE_NODE)
        case asyncssh.Error():
            return LinkProblem("network", clean(error.reason, 120).lower(), _CHECK_THE_NODE)
    return LinkProblem("network", clean(str(error) or type(error).__name__, 120), _CHECK_THE_NODE)


def launch_problem(python: str | None, status: int | None, output: bytes) -> LinkProblem:
    """Why the agent's marker never came."""
    python = python or DEFAULT_PYTHON
    text = output.decode(errors="replace")
    said = last_line(output)
    if status == 127 or (status and _NO_PYTHON.search(text) and python in text):
        return LinkProblem("python", f"{python} is not on the node", _SET_PYTHON)
    if _OLD_PYTHON.search(text):
        return LinkProblem("python", f"{python} is older than 3.6", _SET_PYTHON)
    return LinkProblem(
        "python",
        "the agent did not start" + (f": {said}" if said else ""),
        f"Check that `ssh NODE {python} -V` answers, and that no start-up file reads stdin.",
    )


def ended_problem(status: int | None, errors: bytes) -> LinkProblem:
    if status is None:
        return LinkProblem("network", "connection lost", _CHECK_THE_NODE)
    said = last_line(errors) if status > 0 else ""
    return LinkProblem(
        "stream",
        "the agent ended" + (f": {said}" if said else ""),
        "gputui starts it again. If this repeats, look for what ends your processes on the node.",
    )
