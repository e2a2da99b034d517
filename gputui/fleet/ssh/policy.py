"""The options of ssh_config that restrict or extend a login, which most hosts have in common."""

import functools
from dataclasses import dataclass

#: The lines of `ssh -G` that a policy is made from.
POLICY_OPTIONS = frozenset(
    {
        *("ciphers", "macs", "kexalgorithms", "hostkeyalgorithms", "casignaturealgorithms"),
        *("pubkeyacceptedalgorithms", "pubkeyacceptedkeytypes", "requiredrsasize", "rsaminsize"),
        *("connecttimeout", "addressfamily", "bindaddress", "bindinterface", "proxyusefdpass"),
        *("knownhostscommand", "pubkeyauthentication", "preferredauthentications"),
        *("gssapiauthentication", "gssapikeyexchange", "hostbasedauthentication"),
        *("pkcs11provider", "verifyhostkeydns"),
        *("sessiontype", "stdinnull", "forkafterauthentication"),
    }
)
_ON, _OFF = ("yes", "true"), ("no", "false")
_PLAIN_SESSION = {"sessiontype": "default", "stdinnull": "no", "forkafterauthentication": "no"}


@dataclass(frozen=True, slots=True)
class Policy:
    #: Each list of algorithms is empty if ssh does not print it.
    ciphers: tuple[str, ...] = ()
    macs: tuple[str, ...] = ()
    key_exchanges: tuple[str, ...] = ()
    host_key_algorithms: tuple[str, ...] = ()
    user_key_algorithms: tuple[str, ...] = ()
    authority_algorithms: tuple[str, ...] = ()
    min_rsa_bits: int = 1024
    connect_timeout_s: int | None = None
    address_family: str = "any"
    bind_address: str | None = None
    #: An option that only the system's ssh can honour.
    unsupported: str | None = None
    uses_kerberos: bool = False
    #: An option that gives the system's ssh a further way to log in.
    other_login: str | None = None
    trusts_dns: bool = False
    #: What the system's ssh must be given to run a command that reads stdin.
    session_overrides: tuple[tuple[str, str], ...] = ()


@functools.lru_cache(64)
def policy_of(lines: tuple[tuple[str, str], ...]) -> Policy:
    options = dict(lines)

    def listed(*keys: str) -> tuple[str, ...]:
        return tuple(name for key in keys for name in options.get(key, "").split(",") if name)

    def number(*keys: str) -> int | None:
        return next((int(n) for n in listed(*keys) if n.isdecimal() and len(n) < 10), None)

    def is_set(key: str) -> bool:
        return options.get(key, "none") not in ("none", *_OFF)

    methods = listed("preferredauthentications") or ("publickey",)
    unsupported = {
        "KnownHostsCommand": is_set("knownhostscommand"),
        "BindInterface": is_set("bindinterface"),
        "ProxyUseFdpass": is_set("proxyusefdpass"),
        "PubkeyAuthentication no": options.get("pubkeyauthentication") in _OFF,
        "PreferredAuthentications without publickey": "publickey" not in methods,
    }
    other_logins = ("PKCS11Provider", "HostbasedAuthentication")
    return Policy(
        ciphers=listed("ciphers"),
        macs=listed("macs"),
        key_exchanges=listed("kexalgorithms"),
        host_key_algorithms=listed("hostkeyalgorithms"),
        user_key_algorithms=listed("pubkeyacceptedalgorithms", "pubkeyacceptedkeytypes"),
        authority_algorithms=listed("casignaturealgorithms"),
        min_rsa_bits=number("requiredrsasize", "rsaminsize") or 1024,
        connect_timeout_s=number("connecttimeout") or None,
        address_family=options.get("addressfamily", "any"),
        bind_address=options.get("bindaddress"),
        unsupported=next((name for name, applies in unsupported.items() if applies), None),
        uses_kerberos=is_set("gssapiauthentication") or is_set("gssapikeyexchange"),
        other_login=next((name for name in other_logins if is_set(name.lower())), None),
        trusts_dns=options.get("verifyhostkeydns") in _ON,
        session_overrides=tuple(
            (key, plain)
            for key, plain in _PLAIN_SESSION.items()
            if options.get(key, plain) != plain
        ),
    )
