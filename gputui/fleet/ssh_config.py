"""How to reach a host, as `ssh -G` tells it: Include and Match mean what they mean to ssh."""

import asyncio
import fnmatch
import getpass
import hashlib
import os
import re
import socket
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gputui.fleet.problems import LinkError
from gputui.model import LinkProblem
from gputui.text import last_line

_RESOLVE_WITHIN_S = 20


@dataclass(frozen=True, slots=True)
class Route:
    name: str
    hostname: str
    port: int
    user: str
    jumps: tuple[str, ...]
    proxy_command: str | None
    identity_files: tuple[str, ...]
    certificate_files: tuple[str, ...]
    identities_only: bool
    agent_socket: str | None
    host_key_alias: str | None
    user_known_hosts: tuple[str, ...]
    global_known_hosts: tuple[str, ...]
    hash_known_hosts: bool
    environment: tuple[tuple[str, str], ...]

    @property
    def known_as(self) -> str:
        """The host's name in a known_hosts file."""
        if self.host_key_alias:
            return self.host_key_alias
        return self.hostname if self.port == 22 else f"[{self.hostname}]:{self.port}"


async def resolve(destination: str, config_file: str | None, via: Sequence[str] = ()) -> Route:
    """`destination` is a node's name or a ProxyJump hop; `via` are the hops ahead of it."""
    hop = destination.removeprefix("ssh://")
    command = ["ssh", "-G", "-T", *(["-F", config_file] if config_file else [])]
    command += ["-J", ",".join(via)] if via else []
    command += ["--", f"ssh://{hop}" if ":" in hop else hop]
    pipe = asyncio.subprocess.PIPE
    try:
        ssh = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe
        )
    except FileNotFoundError:
        raise _unresolved("ssh is not installed here", "Install the OpenSSH client.") from None
    try:
        output, errors = await asyncio.wait_for(ssh.communicate(), _RESOLVE_WITHIN_S)
    except TimeoutError:
        ssh.kill()
        raise _unresolved("`ssh -G` did not answer", "Check `Match exec` in ssh_config.") from None
    if ssh.returncode != 0:
        said = last_line(errors.partition(b"\n")[0])
        raise _unresolved(f"ssh rejects its config: {said}", "Mend ssh_config; `ssh -G` tests it.")
    return parse(hop, output.decode(errors="replace"))


def parse(name: str, output: str) -> Route:
    options: defaultdict[str, list[str]] = defaultdict(list)
    for line in output.splitlines():
        key, _, value = line.partition(" ")
        if value != "none":
            options[key].append(value)

    def one(key: str) -> str:
        return options[key][0] if options[key] else ""

    tokens = _tokens(one("host") or name, one("hostname"), one("port"), one("user"))
    tokens["k"] = one("hostkeyalias") or tokens["n"]

    def paths(values: list[str]) -> tuple[str, ...]:
        return tuple(_expand_path(value, tokens) for value in values)

    agent = one("identityagent")
    if "identityagent none" not in output and agent in ("", "SSH_AUTH_SOCK"):
        agent = os.environ.get("SSH_AUTH_SOCK", "")
    return Route(
        name=name,
        hostname=one("hostname"),
        port=int(one("port")),
        user=one("user"),
        jumps=tuple(filter(None, _expand_tokens(one("proxyjump"), tokens).split(","))),
        proxy_command=_expand_tokens(one("proxycommand"), tokens) or None,
        identity_files=paths(options["identityfile"]),
        certificate_files=paths(options["certificatefile"]),
        identities_only=one("identitiesonly") == "yes",
        agent_socket=_expand_path(agent, tokens) if agent else None,
        host_key_alias=one("hostkeyalias") or None,
        user_known_hosts=paths(one("userknownhostsfile").split()),
        global_known_hosts=paths(one("globalknownhostsfile").split()),
        hash_known_hosts=one("hashknownhosts") == "yes",
        environment=_environment(options["sendenv"], options["setenv"]),
    )


def _tokens(alias: str, hostname: str, port: str, user: str) -> dict[str, str]:
    local = socket.gethostname()
    return {
        "%": "%",
        "C": hashlib.sha1(f"{local}{hostname}{port}{user}".encode()).hexdigest(),
        "d": str(Path.home()),
        "h": hostname,
        "i": str(os.getuid()),
        "L": local.partition(".")[0],
        "l": local,
        "n": alias,
        "p": port,
        "r": user,
        "u": getpass.getuser(),
    }


def _expand_tokens(value: str, tokens: dict[str, str]) -> str:
    return re.sub(r"%(.)", lambda found: tokens.get(found[1], found[0]), value)


def _expand_path(value: str, tokens: dict[str, str]) -> str:
    return os.path.expanduser(os.path.expandvars(_expand_tokens(value, tokens)))  # noqa: PTH111


def _environment(send: list[str], assignments: list[str]) -> tuple[tuple[str, str], ...]:
    sent = {
        name: os.environ[name] for wanted in send for name in fnmatch.filter(os.environ, wanted)
    }
    assigned = {name: value for name, _, value in (a.partition("=") for a in assignments)}
    return tuple((sent | assigned).items())


def _unresolved(cause: str, mend: str) -> LinkError:
    return LinkError(LinkProblem("ssh-config", cause, mend))
