"""How to reach a host. It comes from `ssh -G`, so Include and Match work as they do in ssh."""

import asyncio
import fnmatch
import getpass
import hashlib
import os
import re
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from gputui.core.model import LinkProblem
from gputui.core.text import last_line
from gputui.fleet.problems import LinkError
from gputui.fleet.ssh.grouping import ConfigFiles, NotUnderstoodError, Prediction
from gputui.fleet.ssh.policy import POLICY_OPTIONS, Policy, policy_of

_RESOLVE_WITHIN_S = 20
MAX_HOPS = 8
_CONFIRMATIONS = 2
_NAMES = {"host", "hostname", "user"}

_resolvers = ThreadPoolExecutor(8)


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
    control_path: str | None
    delegates_credentials: bool
    revoked_host_keys: str | None = None
    policy: Policy = field(default_factory=Policy)

    @property
    def server(self) -> tuple[object, ...]:
        """Equal for two names of one sshd."""
        return self.jumps, self.proxy_command, self.hostname, self.port

    @property
    def has_control_socket(self) -> bool:
        try:
            return self.control_path is not None and Path(self.control_path).is_socket()
        except OSError:
            return False

    @property
    def known_as(self) -> str:
        """The host's name in a known_hosts file."""
        if self.host_key_alias:
            return self.host_key_alias
        return self.hostname if self.port == 22 else f"[{self.hostname}]:{self.port}"


@dataclass(slots=True)
class _Group:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    #: `ssh -G` for its first host.
    output: str = ""
    first: Route | None = None
    confirmed: int = 0
    refuted: bool = False

    def route_to(self, host: str, prediction: Prediction) -> Route:
        own = prediction.own
        if self.first is None or "%" in self.output or not own.keys() <= _NAMES:
            return parse(host, prediction.applied_to(self.output))
        # With no token to expand, the names are all that differs.
        user = own.get("user", self.first.user)
        return replace(self.first, name=host, hostname=own["hostname"], user=user)


class Routes:
    """Asks ssh about two hosts of each group that its config treats alike, and derives the rest."""

    def __init__(self, config_file: str | None) -> None:
        self._config_file = config_file
        self._known: dict[tuple[str, tuple[str, ...]], Route] = {}
        self._asking: defaultdict[tuple[str, tuple[str, ...]], asyncio.Lock] = defaultdict(
            asyncio.Lock
        )
        self._reading = asyncio.Lock()
        self._files: ConfigFiles | None = None
        self._has_read_files = False
        self._groups: defaultdict[object, _Group] = defaultdict(_Group)
        self._derived: set[str] = set()
        self._doubted: set[str] = set()

    async def to(self, host: str, via: tuple[str, ...] = ()) -> Route:
        async with self._asking[host, via]:
            if (host, via) not in self._known:
                alone = via or host in self._doubted or len(self._asking) <= _CONFIRMATIONS
                route = None if alone else await self._from_group(host)
                self._known[host, via] = route or await resolve(host, self._config_file, via)
            return self._known[host, via]

    def doubt(self, host: str) -> None:
        """After a failed login: a route that was derived is asked of ssh itself next time."""
        if host in self._derived:
            self._derived.remove(host)
            self._doubted.add(host)
            self._known.pop((host, ()), None)

    async def _from_group(self, host: str) -> Route | None:
        async with self._reading:
            if not self._has_read_files or (self._files and self._files.have_changed):
                self._files = await _read_config_files(host, self._config_file)
                self._has_read_files, self._groups = True, defaultdict(_Group)
            await asyncio.sleep(0)  # a whole fleet may be waiting here
        if self._files is None:
            return None
        try:
            prediction = self._files.predict(host)
        except NotUnderstoodError:
            return None
        group = self._groups[prediction.group]
        async with group.lock:
            if group.refuted:
                return None
            if group.confirmed >= _CONFIRMATIONS:
                self._derived.add(host)
                return group.route_to(host, prediction)
            output = (await _ask(host, self._config_file)).stdout.decode(errors="replace")
            route, group.output = parse(host, output), group.output or output
            group.refuted = route != group.route_to(host, prediction)
            group.first = group.first or route
            group.confirmed += 1
            return route

    async def hops_to(self, host: str) -> list[Route]:
        """The jump hosts in order, and then the host."""
        hops = [await self.to(host)]
        while jumps := hops[0].jumps:
            if len(hops) > MAX_HOPS:
                raise proxy_loop_error(jumps[-1])
            hops.insert(0, await self.to(jumps[-1], jumps[:-1]))
        return hops


def proxy_loop_error(hop: str) -> LinkError:
    fix = f"Give {hop} `ProxyJump none` in ssh_config."
    return _unresolved("ProxyJump forms a loop", fix)


def destination(hop: str) -> str:
    """ssh takes a port after the name only in a URL."""
    return f"ssh://{hop}" if ":" in hop else hop


async def resolve(host: str, config_file: str | None, via: Sequence[str] = ()) -> Route:
    """`host` is a node's name or a ProxyJump hop; `via` are the hops ahead of it."""
    hop = host.removeprefix("ssh://")
    ssh = await _ask(hop, config_file, *(["-J", ",".join(via)] if via else []))
    return parse(hop, ssh.stdout.decode(errors="replace"))


async def _read_config_files(host: str, config_file: str | None) -> ConfigFiles | None:
    """None if only ssh can understand them."""
    try:
        log = (await _ask(host, config_file, "-v")).stderr.decode(errors="replace")
        first_pass = re.split(r"(?i)debug1: re-?(?:parsing|reading) configuration", log)[0]
        files = re.findall(r"debug1: Reading configuration data ([^\r\n]+)", first_pass)
        return await asyncio.to_thread(ConfigFiles, files, config_file) if files else None
    except (LinkError, NotUnderstoodError, OSError):
        return None


async def _ask(
    hop: str, config_file: str | None, *flags: str
) -> subprocess.CompletedProcess[bytes]:
    command = ["ssh", "-G", "-T", *(["-F", config_file] if config_file else []), *flags]
    command += ["--", destination(hop)]
    try:
        ssh = await asyncio.get_running_loop().run_in_executor(_resolvers, _run, command)
    except FileNotFoundError:
        raise _unresolved("ssh is not installed here", "Install the OpenSSH client.") from None
    except subprocess.TimeoutExpired:
        raise _unresolved("`ssh -G` did not answer", "Check `Match exec` in ssh_config.") from None
    if ssh.returncode != 0:
        message = last_line(ssh.stderr.partition(b"\n")[0])
        raise _unresolved(
            f"ssh rejects its config: {message}", "Fix ssh_config; `ssh -G` tests it."
        )
    return ssh


def _run(command: list[str]) -> subprocess.CompletedProcess[bytes]:
    """In a thread: uvloop would fork the whole collector, which costs as much as ssh does."""
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_RESOLVE_WITHIN_S
    )


def parse(name: str, output: str) -> Route:
    options: defaultdict[str, list[str]] = defaultdict(list)
    policy = []
    for line in output.splitlines():
        key, _, value = line.partition(" ")
        if key in POLICY_OPTIONS:
            policy.append((key, value))
        if value != "none":
            options[key].append(value)

    def one(key: str) -> str:
        return options[key][0] if options[key] else ""

    if not (one("hostname") and re.fullmatch(r"[0-9]{1,5}", one("port"))) or "\0" in output:
        fix = "Put OpenSSH's own ssh first on PATH."
        raise _unresolved("`ssh -G` names no host and port", fix)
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
        control_path=_expand_path(one("controlpath"), tokens) or None,
        delegates_credentials=one("gssapidelegatecredentials") == "yes",
        revoked_host_keys=_expand_path(one("revokedhostkeys"), tokens) or None,
        policy=policy_of(tuple(policy)),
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
    if "%" not in value:
        return value
    return re.sub(r"%(.)", lambda found: tokens.get(found[1], found[0]), value)


def _expand_path(value: str, tokens: dict[str, str]) -> str:
    path = os.path.expandvars(_expand_tokens(value, tokens))
    return sys.intern(os.path.expanduser(path))  # noqa: PTH111


def _environment(send: list[str], assignments: list[str]) -> tuple[tuple[str, str], ...]:
    sent = {
        name: os.environ[name] for wanted in send for name in fnmatch.filter(os.environ, wanted)
    }
    assigned = {name: value for name, _, value in (a.partition("=") for a in assignments)}
    return tuple((sent | assigned).items())


def _unresolved(cause: str, fix: str) -> LinkError:
    return LinkError(LinkProblem("ssh-config", cause, fix))


# Released names.
going_round = proxy_loop_error
