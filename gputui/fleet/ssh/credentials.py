"""The keys to log in with: ssh-agent's and ssh_config's, and never a prompt."""

import asyncio
import contextlib
import copy
import functools
import os
import stat
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import asyncssh
from asyncssh.packet import SSHPacket

from gputui.fleet.ssh.config import Route
from gputui.fleet.ssh.grouping import file_version

_AGENT_ANSWERS_WITHIN_S = 5
# An agent answers one request at a time, so logins that begin together share its list.
_AGENT_LIST_LASTS_S = 0.5


class _Identity(NamedTuple):
    """What one file holds. An encrypted key gives only its public half."""

    private: asyncssh.SSHKeyPair | None = None
    public: bytes | None = None
    certificate: asyncssh.SSHCertificate | None = None


class Credentials:
    def __init__(self) -> None:
        self._agents: dict[str, asyncssh.SSHAgentClient] = {}
        self._listed: dict[str, tuple[float, Sequence[asyncssh.SSHKeyPair]]] = {}
        self._listing = asyncio.Lock()

    async def keys_for(self, route: Route) -> list[asyncssh.SSHKeyPair]:
        """In OpenSSH's order: certificates, the keys that ssh_config names, the agent's others."""
        in_agent = await self._agent_keys(route.agent_socket) if route.agent_socket else []
        named = [each for path in route.identity_files for each in _identities(path)]
        files = route.certificate_files or [f"{path}-cert.pub" for path in route.identity_files]
        certificates = [
            each.certificate for each in (*map(_read, files), *named) if each.certificate
        ]
        # A key in a file comes last, and wins: it signs without waiting for the agent.
        signers = {key.public_data: key for key in in_agent}
        signers |= {each.private.public_data: each.private for each in named if each.private}
        certified = [
            _with_certificate(signers[each.key.public_data], each)
            for each in certificates
            if each.key.public_data in signers
        ]
        wanted = [each.public for each in named if each.public in signers]
        held = {key.public_data for key in in_agent}
        order = [data for data in wanted if data in held]
        order += [] if route.identities_only else [key.public_data for key in in_agent]
        keys = [*certified, *(signers[data] for data in dict.fromkeys(order + wanted) if data)]
        return [key for key in keys if not is_short_rsa(key.public_data, route.policy.min_rsa_bits)]

    def close(self) -> None:
        for agent in self._agents.values():
            agent.close()

    async def _agent_keys(self, socket: str) -> Sequence[asyncssh.SSHKeyPair]:
        """Asked anew, so that `ssh-add` in another window fixes a refused login."""
        async with self._listing:
            if time.monotonic() >= self._listed.get(socket, (0.0, ()))[0]:
                keys = await self._ask_agent(socket)
                self._listed[socket] = time.monotonic() + _AGENT_LIST_LASTS_S, keys
            return self._listed[socket][1]

    async def _ask_agent(self, socket: str) -> Sequence[asyncssh.SSHKeyPair]:
        agent = self._agents.setdefault(socket, asyncssh.SSHAgentClient(socket))
        try:
            return await asyncio.wait_for(agent.get_keys(), _AGENT_ANSWERS_WITHIN_S)
        except (OSError, ValueError):
            agent.close()
            self._agents.pop(socket, None)
            return ()


def is_short_rsa(public_data: bytes, min_bits: int) -> bool:
    packet = SSHPacket(public_data)
    kind = packet.get_string()
    if not kind.startswith(b"ssh-rsa"):
        return False
    if b"-cert-" in kind:
        packet.get_string()  # the nonce
    packet.get_mpint()  # the exponent
    return packet.get_mpint().bit_length() < min_bits


def _with_certificate(
    key: asyncssh.SSHKeyPair, certificate: asyncssh.SSHCertificate
) -> asyncssh.SSHKeyPair:
    certified = copy.copy(key)
    certified.set_certificate(certificate)
    return certified


def _identities(path: str) -> tuple[_Identity, _Identity]:
    return _read(path), _read(f"{path}.pub")


def _read(path: str) -> _Identity:
    """Read again when it changes, as a certificate does when it is renewed."""
    version = file_version(path)
    return _parsed(path, version) if version else _Identity()


@functools.lru_cache(256)
def _parsed(path: str, version: tuple[int, ...]) -> _Identity:
    with contextlib.suppress(OSError, ValueError):
        return _Identity(certificate=asyncssh.read_certificate(path))
    with contextlib.suppress(OSError, ValueError):
        status = Path(path).stat()
        # ssh ignores a key of yours that others may read.
        if status.st_uid != os.getuid() or not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            [private] = asyncssh.load_keypairs([asyncssh.read_private_key(path)])
            return _Identity(private, private.public_data)
    with contextlib.suppress(OSError, ValueError):
        return _Identity(public=asyncssh.read_public_key(path).public_data)
    return _Identity()
