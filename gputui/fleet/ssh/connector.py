"""Opens verified SSH connections, a bounded number at a time, through one tunnel per jump host."""

import asyncio
import functools
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, cast

import asyncssh
from asyncssh.public_key import SSHOpenSSHCertificate, decode_ssh_certificate

from gputui.core.model import LinkProblem
from gputui.fleet import problems
from gputui.fleet.messages import SshSettings
from gputui.fleet.problems import LinkError, connection_problem
from gputui.fleet.ssh.config import MAX_HOPS, Route, Routes, proxy_loop_error
from gputui.fleet.ssh.credentials import Credentials, is_short_rsa
from gputui.fleet.ssh.host_keys import KnownHosts, Trusted
from gputui.fleet.ssh.limiter import LoginLimiter
from gputui.fleet.ssh.packets import send_no_empty_packets
from gputui.fleet.ssh.support import algorithms_for, unsupported_option

Connection = asyncssh.SSHClientConnection
_Hops = tuple[str, ...]

CONNECT_WITHIN_S = 10
# A ProxyCommand may have to open a session of its own first.
_PROXY_WITHIN_S = 60
#: ConnectTimeout covers neither authentication nor the login shell's start.
LOGIN_WITHIN_S = 20
_KEEPALIVE_S = 10
_HANDSHAKES = 32
_SLOT_S = 0.5
# sshd's default MaxStartups begins to drop logins at 10 unauthenticated connections.
HANDSHAKES_PER_SERVER = 8
TUNNEL_RETRY_S = 2.0
# sshd adds a penalty of 5 s for each refused login, and blocks an address that has 15 s.
_REFUSED_RETRY_S, _LONGEST_RETRY_S = 10.0, 60.0
_CERTIFIED = b"-cert-v01@openssh.com"
_FAMILIES = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}


def connect_within_s(route: Route) -> int:
    """How long the server has to send its version."""
    default_s = _PROXY_WITHIN_S if route.proxy_command else CONNECT_WITHIN_S
    return route.policy.connect_timeout_s or default_s


class JumpFailure(NamedTuple):
    problem: LinkProblem
    wait_s: float
    retry_at: float


def jump_failure(problem: LinkProblem, last: JumpFailure | None) -> JumpFailure:
    """The wait doubles with each refused login."""
    wait_s = TUNNEL_RETRY_S
    if problem.stage == "login":
        wait_s = min(_LONGEST_RETRY_S, max(_REFUSED_RETRY_S, 2 * last.wait_s if last else 0))
    return JumpFailure(problem, wait_s, time.monotonic() + wait_s)


class _HandshakeObserver(asyncssh.SSHClient):
    """Records the host key and banner of a failed handshake, for the error message."""

    def __init__(self, trusted: Trusted, is_listed: Callable[[asyncssh.SSHKey], bool]) -> None:
        self._trusted = trusted
        self._is_listed = is_listed
        self._connection: Connection | None = None
        self.offered_key: asyncssh.SSHKey | None = None
        self.banner = ""

    @property
    def server_answered(self) -> bool:
        return bool(self._connection and self._connection.get_extra_info("server_version"))

    def connection_made(self, conn: Connection) -> None:
        self._connection = conn
        send_no_empty_packets(conn)
        conn._validate_host_key = functools.partial(  # type: ignore[method-assign]
            self._verified_key, conn._validate_host_key
        )

    def _verified_key(
        self,
        verify: Callable[[str, str, int, bytes, bytes], asyncssh.SSHKey],
        host: str,
        address: str,
        port: int,
        data: bytes,
        algorithm: bytes,
    ) -> asyncssh.SSHKey:
        """As in ssh, the key in a certificate that is not valid may itself be listed."""
        try:
            return verify(host, address, port, data, algorithm)
        except ValueError:
            if not algorithm.endswith(_CERTIFIED):
                raise
            certificate = cast("SSHOpenSSHCertificate", decode_ssh_certificate(data))
            if certificate.signing_key in self._trusted.revoked:
                raise
        try:
            data, algorithm = certificate.key.public_data, algorithm.removesuffix(_CERTIFIED)
            return verify(host, address, port, data, algorithm)
        finally:
            if self._trusted.authorities:  # then the certificate is what is wrong
                self.offered_key = None

    def validate_host_public_key(
        self, host: str, addr: str, port: int, key: asyncssh.SSHKey
    ) -> bool:
        self.offered_key = key
        return self._is_listed(key)

    def auth_banner_received(self, msg: str, lang: str) -> None:
        self.banner = (self.banner + msg)[-4096:]


class Connector:
    def __init__(self, settings: SshSettings) -> None:
        self.routes = Routes(settings.config_file)
        self._known_hosts = KnownHosts(settings.own_known_hosts)
        self._credentials = Credentials()
        self._handshakes = LoginLimiter(_HANDSHAKES, _SLOT_S)
        self._per_server: defaultdict[tuple[object, ...], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(HANDSHAKES_PER_SERVER)
        )
        self._tunnels: dict[_Hops, Connection] = {}
        self._tunnel_locks: defaultdict[_Hops, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._tunnel_failures: dict[_Hops, JumpFailure] = {}

    async def connect(self, route: Route, on_the_way_to: tuple[_Hops, ...] = ()) -> Connection:
        """Raises LinkError, and nothing else, for a host that cannot be reached."""
        if option := unsupported_option(route):
            raise LinkError(problems.unsupported_problem(option))
        tunnel = await self._tunnel(route.jumps, on_the_way_to) if route.jumps else None
        async with self._per_server[route.server], self._handshakes.take():
            trusted = await self._known_hosts.without_search(route)
            connection = await self._handshake(route, tunnel, trusted)
        key, min_bits = connection.get_server_host_key(), route.policy.min_rsa_bits
        if key and is_short_rsa(key.public_data, min_bits):
            connection.abort()
            raise LinkError(problems.short_key_problem(min_bits))
        return connection

    def close(self) -> None:
        self._credentials.close()
        for tunnel in self._tunnels.values():
            tunnel.close()

    async def _tunnel(self, hops: _Hops, on_the_way_to: tuple[_Hops, ...]) -> Connection:
        if hops in on_the_way_to or len(on_the_way_to) > MAX_HOPS:
            raise proxy_loop_error(hops[-1])
        async with self._tunnel_locks[hops]:
            if hops in self._tunnels and not self._tunnels[hops].is_closed():
                return self._tunnels[hops]
            # Callers that queued behind a failed attempt get the same error.
            last = self._tunnel_failures.get(hops)
            if last and time.monotonic() < last.retry_at:
                raise LinkError(last.problem)
            try:
                route = await self.routes.to(hops[-1], via=hops[:-1])
                self._tunnels[hops] = await self.connect(route, (*on_the_way_to, hops))
            except LinkError as error:
                named = error.at_jump_host(hops[-1])
                self._tunnel_failures[hops] = jump_failure(named.problem, last)
                raise named from None
            self._tunnel_failures.pop(hops, None)
            return self._tunnels[hops]

    async def _handshake(
        self, route: Route, tunnel: Connection | None, trusted: Trusted
    ) -> Connection:
        watch = _HandshakeObserver(
            trusted,
            lambda key: bool(trusted.unsearched_types) and self._known_hosts.lists(route, key),
        )
        try:
            return await self._open(route, tunnel, trusted, watch)
        except asyncssh.HostKeyNotVerifiable:
            searched = await self._known_hosts.search(route)
            if trusted.unsearched_types and searched[:2] != trusted[:2]:
                # The host may have shown another kind of key than the one that is listed.
                return await self._handshake(route, tunnel, searched)
            raise LinkError(self._known_hosts.problem_with(route, watch.offered_key)) from None
        except (OSError, ValueError, asyncssh.Error) as error:
            if any(trusted[:2]) and "No matching host key algorithm" in str(error):
                # asyncssh asks only for the kinds of key that it trusts. With none trusted the
                # handshake always fails, but it shows the key that the host has now.
                nothing = Trusted([], [], trusted.revoked, None, trusted.unsearched_types)
                return await self._handshake(route, tunnel, nothing)
            raise LinkError(connection_problem(error, route.user, watch.banner)) from None

    async def _open(
        self, route: Route, tunnel: Connection | None, trusted: Trusted, watch: _HandshakeObserver
    ) -> Connection:
        policy, allowed = route.policy, algorithms_for(route.policy)
        keys = await self._credentials.keys_for(route)
        host_keys = [each for each in trusted.algorithms if each in allowed.host_keys]
        # asyncssh asks for a certificate only if given an authority. A revoked one admits nobody.
        authorities = trusted.authorities or trusted.revoked[: bool(trusted.keys)]
        loop, within_s = asyncio.get_running_loop(), connect_within_s(route)
        async with asyncio.timeout(within_s + LOGIN_WITHIN_S) as deadline:
            unanswered = loop.call_later(
                within_s,
                lambda: None if watch.server_answered else deadline.reschedule(loop.time()),
            )
            try:
                return await asyncssh.connect(
                    route.hostname,
                    route.port,
                    config=None,
                    tunnel=tunnel,
                    proxy_command=route.proxy_command
                    and ["sh", "-c", f"exec {route.proxy_command}"],
                    family=_FAMILIES.get(policy.address_family, socket.AF_UNSPEC),
                    local_addr=(policy.bind_address, 0) if policy.bind_address else (),
                    username=route.user,
                    env=dict(route.environment),
                    client_factory=lambda: watch,
                    client_keys=keys or None,
                    agent_path=None,
                    gss_host=None,
                    preferred_auth="publickey",
                    known_hosts=(trusted.keys, authorities, trusted.revoked),
                    host_key_alias=route.host_key_alias,
                    server_host_key_algs=host_keys or allowed.host_keys,
                    x509_trusted_certs=None,
                    x509_trusted_cert_paths=None,
                    kex_algs=allowed.key_exchanges,
                    encryption_algs=allowed.ciphers,
                    mac_algs=allowed.macs,
                    pubkey_signature_algs=allowed.user_keys,
                    ca_signature_algs=allowed.authorities,
                    compression_algs=["none"],
                    keepalive_interval=_KEEPALIVE_S,
                    keepalive_count_max=2,
                )
            finally:
                unanswered.cancel()
