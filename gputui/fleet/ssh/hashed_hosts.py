"""The hashed entries of a known_hosts file.

Each has its own salt, so finding a name costs an HMAC for every entry, and a fleet costs the
square of its size. But a host shows its key, and only the entries with that key need be tried.
"""

import base64
import hmac
from collections import defaultdict, deque


class HashedHosts:
    def __init__(self) -> None:
        self._entries: list[tuple[bytes, bytes, bytes]] = []
        self._unclaimed: defaultdict[bytes, deque[tuple[bytes, bytes]]] = defaultdict(deque)
        self._claimed: set[tuple[str, bytes]] = set()
        self._searched: dict[str, list[bytes]] = {}
        #: The kinds of key that the entries have, such as `ssh-ed25519`.
        self.key_types: set[str] = set()

    def add(self, line: str) -> None:
        """Raises ValueError for a damaged line."""
        name, key_type, key_text, *_ = line.split()
        salt, digest = map(base64.b64decode, name.removeprefix("|1|").split("|"))
        key = base64.b64decode(key_text)
        self._entries.append((salt, digest, key))
        self._unclaimed[key].append((salt, digest))
        self.key_types.add(key_type)

    def lists(self, name: str, key: bytes) -> bool:
        """Where nodes share a key, it goes on from the last match: they come in much that order."""
        if (name, key) in self._claimed:
            return True
        entries, encoded = self._unclaimed.get(key, deque()), name.encode()
        for index, (salt, digest) in enumerate(entries):
            if hmac.digest(salt, encoded, "sha1") == digest:
                entries.rotate(-index)
                entries.popleft()
                self._claimed.add((name, key))
                return True
        return False

    def was_searched_for(self, name: str) -> bool:
        return name in self._searched or not self._entries

    def keys_of(self, name: str) -> list[bytes]:
        """Tries every entry, the first time."""
        if not self.was_searched_for(name):
            encoded = name.encode()
            self._searched[name] = [
                key
                for salt, digest, key in self._entries
                if hmac.digest(salt, encoded, "sha1") == digest
            ]
        return self._searched.get(name, [])
