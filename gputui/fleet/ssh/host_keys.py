"""Which host keys are trusted. They are always verified, whatever ssh_config says."""

import asyncio
import base64
import contextlib
import functools
import hmac
import os
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import asyncssh
from asyncssh.public_key import decode_ssh_public_key

from gputui.core.model import HostKeyOffer, LinkProblem
from gputui.fleet.problems import REVOKED
from gputui.fleet.ssh.config import Route
from gputui.fleet.ssh.grouping import file_version
from gputui.fleet.ssh.hashed_hosts import HashedHosts

_PLAIN_ALGORITHMS = [
    "ssh-ed25519",
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ecdsa-sha2-nistp521",
    "rsa-sha2-512",
    "rsa-sha2-256",
    "ssh-rsa",  # offered only where ssh_config allows it
]

_reader = ThreadPoolExecutor(1)


class Trusted(NamedTuple):
    keys: list[asyncssh.SSHKey]
    authorities: list[asyncssh.SSHKey]
    revoked: list[asyncssh.SSHKey]
    listed_in: str | None
    #: The kinds of key among hashed entries that have not been searched for this host.
    unsearched_types: frozenset[str] = frozenset()

    @property
    def algorithms(self) -> list[str]:
        """Those that we can verify come first. The rest let us see and report any other key."""
        known = {alg.decode() for key in self.keys for alg in key.sig_algorithms}
        known = known or {
            alg for alg in _PLAIN_ALGORITHMS if _type_of(alg) in self.unsearched_types
        }
        plain = sorted(_PLAIN_ALGORITHMS, key=lambda algorithm: algorithm not in known)
        certified = [f"{algorithm}-cert-v01@openssh.com" for algorithm in plain]
        if self.authorities:
            return certified + plain
        # Only the certificate shows that a listed key was signed by a revoked authority.
        return certified[: len(known.intersection(plain)) if self.revoked else 0] + plain


class _File(NamedTuple):
    version: tuple[int, ...]
    plain: asyncssh.SSHKnownHosts
    hashed: HashedHosts


class KnownHosts:
    def __init__(self, own_file: str) -> None:
        self._own_file = own_file
        self._parsed: dict[str, _File] = {}

    def trusted_for(self, route: Route) -> Trusted:
        """It searches every hashed entry: on an event loop, use `search`."""
        trusted = self._listed_as(route.known_as, route)
        if trusted.keys or trusted.authorities or route.host_key_alias or route.port == 22:
            return trusted
        portless = self._listed_as(route.hostname, route)  # ssh falls back on this too
        return portless._replace(revoked=trusted.revoked + portless.revoked)

    async def search(self, route: Route) -> Trusted:
        return await asyncio.get_running_loop().run_in_executor(_reader, self.trusted_for, route)

    async def without_search(self, route: Route) -> Trusted:
        """Leaves out the hashed entries, if they are costly. `lists` then checks a host's key."""
        for path in self._paths(route):
            if path not in self._parsed or self._parsed[path].version != file_version(path):
                await asyncio.get_running_loop().run_in_executor(_reader, self._read, path)
        unsearched = frozenset(
            key_type
            for path in self._paths(route)
            if not (hashed := self._parsed[path].hashed).was_searched_for(route.known_as)
            for key_type in hashed.key_types
        )
        if not unsearched:
            return self.trusted_for(route)
        trusted = self._listed_as(route.known_as, route, with_hashed=False)
        return trusted._replace(unsearched_types=unsearched)

    def lists(self, route: Route, key: asyncssh.SSHKey) -> bool:
        """Whether a hashed entry gives the host this key."""
        files = (self._parsed[path] for path in self._paths(route))
        return any(file.hashed.lists(route.known_as, key.public_data) for file in files)

    def problem_with(self, route: Route, key: asyncssh.SSHKey | None) -> LinkProblem:
        """Why `key` was not accepted. None stands for a revoked key or a bad certificate."""
        if key is None:
            return REVOKED
        fingerprint = key.get_fingerprint()
        if listed_in := self.trusted_for(route).listed_in:
            forget = shlex.join(["ssh-keygen", "-R", route.known_as, "-f", listed_in])
            return LinkProblem(
                "host-key",
                "the host key has CHANGED",
                f"It is now {fingerprint}. Only if the node was reinstalled, run `{forget}` and "
                "then `gputui trust`. Otherwise this may be a man-in-the-middle attack.",
            )
        name = _hashed(route.known_as) if route.hash_known_hosts else route.known_as
        offer = HostKeyOffer(
            host=route.name,
            fingerprint=fingerprint,
            known_hosts_line=f"{name} {key.export_public_key().decode().strip()}",
            known_hosts_file=next(filter(_can_keep_keys, route.user_known_hosts), self._own_file),
        )
        fix = f"Its fingerprint is {fingerprint}. Check that, and accept it with `gputui trust`."
        return LinkProblem("host-key", "unknown host key", fix, offer)

    def _paths(self, route: Route) -> tuple[str, ...]:
        return *route.user_known_hosts, *route.global_known_hosts, self._own_file

    def _listed_as(self, name: str, route: Route, with_hashed: bool = True) -> Trusted:
        listed = revoked_keys(route.revoked_host_keys) if route.revoked_host_keys else None
        trusted = Trusted([], [], list(listed or ()), None)
        for path in self._paths(route):
            if not (file := self._read(path)).version:
                continue
            plain, authorities, revoked, *_ = file.plain.match(name, "", None)
            keys = list(plain)
            for data in file.hashed.keys_of(name) if with_hashed else ():
                with contextlib.suppress(ValueError):
                    keys.append(decode_ssh_public_key(data))
            trusted = Trusted(
                [*trusted.keys, *keys],
                [*trusted.authorities, *authorities],
                [*trusted.revoked, *revoked],
                trusted.listed_in or (path if keys else None),
            )
        return trusted

    def _read(self, path: str) -> _File:
        """Parsed once, and again when the file changes."""
        version = file_version(path)
        if path not in self._parsed or self._parsed[path].version != version:
            self._parsed[path] = _parse(path, version)
        return self._parsed[path]


def revoked_keys(path: str) -> list[asyncssh.SSHKey] | None:
    """The keys of a RevokedHostKeys file. None if it cannot be read as a list, as a KRL cannot."""
    return _listed_keys(path, file_version(path))


@functools.lru_cache(16)
def _listed_keys(path: str, version: tuple[int, ...]) -> list[asyncssh.SSHKey] | None:
    try:
        lines = map(bytes.strip, Path(path).read_bytes().splitlines())
        return [asyncssh.import_public_key(line) for line in lines if line and line[:1] != b"#"]
    except (OSError, ValueError):
        return None


def _parse(path: str, version: tuple[int, ...]) -> _File:
    file = _File(version, asyncssh.SSHKnownHosts(), HashedHosts())
    with contextlib.suppress(OSError):
        for line in Path(path).read_text(errors="replace").splitlines():
            with contextlib.suppress(ValueError):  # ssh also skips a damaged line
                add = file.hashed.add if line.startswith("|1|") else file.plain.load
                add(_revoking_its_key(_without_networks(line)))
    return file


def _without_networks(line: str) -> str:
    """asyncssh would take 10.0.0.0/8 for a network. To ssh it is a name that no host has."""
    words = line.split()
    place = int(line.lstrip().startswith("@"))
    if len(words) > place and not words[place].startswith("|"):
        words[place] = words[place].replace("/", "%")
    return " ".join(words)


def _revoking_its_key(line: str) -> str:
    """To ssh, a line that revokes a certificate revokes the key in it."""
    match line.split():
        case ["@revoked", names, kind, data, *_] if "-cert-" in kind:
            key = asyncssh.import_certificate(f"{kind} {data}").key
            return f"@revoked {names} {key.export_public_key().decode()}"
    return line


def _type_of(algorithm: str) -> str:
    return "ssh-rsa" if "rsa" in algorithm else algorithm


def _can_keep_keys(path: str) -> bool:
    return path != os.devnull and (os.access(path, os.W_OK) or not Path(path).exists())


def _hashed(name: str) -> str:
    salt = os.urandom(20)
    fields: Sequence[bytes] = (salt, hmac.digest(salt, name.encode(), "sha1"))
    return "|1|" + "|".join(base64.b64encode(field).decode() for field in fields)
