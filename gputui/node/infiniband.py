"""InfiniBand and RoCE ports, from sysfs."""

import fnmatch
import re
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

from .files import Files
from .rates import Rate, known_sum

_ROOT = "/sys/class/infiniband/"
_ERROR_COUNTERS = (
    "link_downed",
    "link_error_recovery",
    "local_link_integrity_errors",
    "port_rcv_errors",
    "symbol_error",
)
_MB_PER_WORD = 4 / 1e6


class Fabric(NamedTuple):
    ports: List[Dict[str, Any]]
    rx_mbs: Optional[float]
    tx_mbs: Optional[float]


class Infiniband:
    """Each counter is a query to the adapter's firmware: read seldom, and off the main thread."""

    def __init__(self, files: Files, ignored: Sequence[str]) -> None:
        self._files = files
        self._ignored = ignored
        self._received = Rate(_MB_PER_WORD)
        self._sent = Rate(_MB_PER_WORD)

    def read(self) -> Fabric:
        folders = {
            f"{device}/{number}": f"{_ROOT}{device}/ports/{number}/"
            for device in self._files.names(_ROOT)
            if not any(fnmatch.fnmatch(device, pattern) for pattern in self._ignored)
            for number in self._files.names(_ROOT + device + "/ports")
        }

        def words(counter: str) -> Optional[int]:
            return known_sum(self._counter(folder, counter) for folder in folders.values())

        return Fabric(
            ports=[self._port(name, folder) for name, folder in sorted(folders.items())],
            rx_mbs=self._received.update(words("port_rcv_data")),
            tx_mbs=self._sent.update(words("port_xmit_data")),
        )

    def _port(self, name: str, folder: str) -> Dict[str, Any]:
        state = self._files.text(folder + "state").partition(": ")[2].lower()
        rate = re.match(r"\d+(\.\d+)?", self._files.text(folder + "rate"))
        counters = {counter: self._counter(folder, counter) for counter in _ERROR_COUNTERS}
        return {
            "name": name,
            "state": state or None,
            "physical_state": self._files.text(folder + "phys_state").partition(": ")[2] or None,
            "rate_gbps": float(rate.group()) if rate and state == "active" else None,
            "errors": {key: count for key, count in counters.items() if count is not None},
        }

    def _counter(self, folder: str, name: str) -> Optional[int]:
        return self._files.number(folder + "counters/" + name)
