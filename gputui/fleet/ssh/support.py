"""What the built-in client can honour of a host's ssh_config."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from asyncssh import encryption, kex, mac, public_key

from gputui.fleet.ssh.config import Route
from gputui.fleet.ssh.host_keys import revoked_keys
from gputui.fleet.ssh.policy import Policy

# AES-GCM is the cheapest per packet, and packets are what a stream costs.
_CHEAPEST_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com")
_OPTIONS = (
    "Ciphers",
    "MACs",
    "KexAlgorithms",
    "HostKeyAlgorithms",
    "PubkeyAcceptedAlgorithms",
    "CASignatureAlgorithms",
)


class Algorithms(NamedTuple):
    """Those that both ssh_config allows and asyncssh has."""

    ciphers: list[str]
    macs: list[str]
    key_exchanges: list[str]
    host_keys: list[str]
    user_keys: list[str]
    authorities: list[str]


@functools.lru_cache(64)
def algorithms_for(policy: Policy) -> Algorithms:
    keys = public_key.get_certificate_algs() + public_key.get_public_key_algs()
    ciphers = _common(policy.ciphers, encryption.get_encryption_algs())
    return Algorithms(
        sorted(ciphers, key=lambda cipher: cipher not in _CHEAPEST_CIPHERS),
        _common(policy.macs, mac.get_mac_algs()),
        _common(policy.key_exchanges, kex.get_kex_algs()),
        _common(policy.host_key_algorithms, keys),
        _common(policy.user_key_algorithms, keys),
        _common(policy.authority_algorithms, public_key.get_ca_signature_algs()),
    )


def unsupported_option(route: Route) -> str | None:
    if route.policy.unsupported:
        return route.policy.unsupported
    if route.revoked_host_keys and revoked_keys(route.revoked_host_keys) is None:
        return "RevokedHostKeys that is not a plain list of keys"
    for option, usable in zip(_OPTIONS, algorithms_for(route.policy), strict=True):
        if not usable:
            return f"these {option}"
    return None


def _common(allowed: Sequence[str], available: Sequence[bytes]) -> list[str]:
    names = [name.decode() for name in available]
    return [name for name in allowed or names if name in names]
