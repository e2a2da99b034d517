"""InfiniBand, RoCE and EFA ports, from sysfs."""

import fnmatch
import re
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Set

from .files import Files
from .rates import Rate, known_sum

_ROOT = "/sys/class/infiniband/"
_PORT_ERRORS = (
    "link_downed",
    "link_error_recovery",
    "local_link_integrity_errors",
    "port_rcv_errors",
    "symbol_error",
)
_BYTES_PER_WORD = 4
_AMAZON = 0x1D0F
# ConnectX's virtual functions. Inside a guest nothing else shows that a device is one.
_VIRTUAL_FUNCTIONS = (0x1004, 0x1012, 0x1014, 0x1016, 0x1018, 0x101A, 0x101C, 0x101E)
# By link layer. A RoCE port sends again what the network dropped, and EFA counts its own drops.
_ADAPTER_ERRORS = {
    "Ethernet": ("local_ack_timeout_err", "packet_seq_err"),
    "EFA": ("rx_drops",),
}


class Fabric(NamedTuple):
    ports: List[Dict[str, Any]]
    rx_mbs: Optional[float]
    tx_mbs: Optional[float]
    #: By port, since its counters were last cleared.
    sent_bytes: Optional[Dict[str, int]] = None


class _PortReader:
    def __init__(self, files: Files, device: str, number: str) -> None:
        self._files = files
        self._name = f"{device}/{number}"
        self._folder = f"{_ROOT}{device}/ports/{number}/"
        self._pci = f"{_ROOT}{device}/device/"
        self._state = ""
        self._answered: Set[str] = set()
        self._refused: Set[str] = set()
        self.sent_bytes: Optional[int] = None
        self.received_bytes: Optional[int] = None

    def read(self) -> Dict[str, Any]:
        text = self._files.text
        state = text(self._folder + "state").partition(": ")[2].lower()
        if state != self._state:
            self._state, self._refused = state, set()
        is_efa = self._files.number(self._pci + "vendor") == _AMAZON or self._name.startswith("efa")
        link_layer = "EFA" if is_efa else text(self._folder + "link_layer") or None
        rate = re.match(r"\d+(\.\d+)?", text(self._folder + "rate"))
        self._read_traffic(is_efa)
        return {
            "name": self._name,
            "state": state or None,
            "physical_state": text(self._folder + "phys_state").partition(": ")[2] or None,
            "rate_gbps": float(rate.group()) if rate and state == "active" else None,
            "errors": self._errors(link_layer),
            "link_layer": link_layer,
            "detachable": self._files.exists(self._pci + "physfn")
            or (link_layer == "Ethernet" and self._is_virtual()),
        }

    def _is_virtual(self) -> bool:
        in_azure = self._name.startswith("mlx5_an")
        return in_azure or self._files.number(self._pci + "device") in _VIRTUAL_FUNCTIONS

    def _read_traffic(self, is_efa: bool) -> None:
        if is_efa:
            self.sent_bytes = self._counter("hw_counters/tx_bytes")
            self.received_bytes = self._counter("hw_counters/rx_bytes")
            return
        sent, received = map(self._counter, ("counters/port_xmit_data", "counters/port_rcv_data"))
        self.sent_bytes = sent and sent * _BYTES_PER_WORD
        self.received_bytes = received and received * _BYTES_PER_WORD

    def _errors(self, link_layer: Optional[str]) -> Dict[str, int]:
        counts = {name: self._counter("counters/" + name) for name in _PORT_ERRORS}
        for name in _ADAPTER_ERRORS.get(link_layer or "", ()):
            counts[name] = self._counter("hw_counters/" + name)
        if link_layer == "Ethernet":
            interfaces = [f"{self._pci}net/{n}/" for n in self._files.names(self._pci + "net")]
            # The maximum, since one drop of the cable counts on every interface on it.
            drops = [self._files.number(each + "carrier_down_count") for each in interfaces]
            counts["carrier_down_count"] = max((n for n in drops if n is not None), default=None)
        return {name: count for name, count in counts.items() if count is not None}

    def _counter(self, name: str) -> Optional[int]:
        """Skips a counter that exists but has never been readable: each read would log an error."""
        if name in self._refused:
            return None
        count = self._files.number(self._folder + name)
        if count is not None:
            self._answered.add(name)
        elif name not in self._answered and self._files.exists(self._folder + name):
            self._refused.add(name)
        return count


def read_adapters(files: Files) -> List[Dict[str, Optional[str]]]:
    return [
        {
            "name": name,
            "firmware": files.text(_ROOT + name + "/fw_ver") or None,
            "board": files.text(_ROOT + name + "/board_id") or None,
        }
        for name in files.names(_ROOT)
    ]


class Infiniband:
    """Each counter is a query to the adapter's firmware: read seldom, and off the main thread."""

    def __init__(self, files: Files, ignored: Sequence[str]) -> None:
        self._files = files
        self._ignored = ignored
        self._readers: Dict[str, _PortReader] = {}
        self._received = Rate(1e-6)
        self._sent = Rate(1e-6)

    def read(self) -> Fabric:
        readers = {
            f"{device}/{number}": self._readers.get(f"{device}/{number}")
            or _PortReader(self._files, device, number)
            for device in self._files.names(_ROOT)
            if not any(fnmatch.fnmatch(device, pattern) for pattern in self._ignored)
            for number in self._files.names(_ROOT + device + "/ports")
        }
        if readers.keys() - self._readers.keys():  # a new port's total is not recent traffic
            self._received, self._sent = Rate(1e-6), Rate(1e-6)
        self._readers = readers
        ports = [reader.read() for _, reader in sorted(readers.items())]
        return Fabric(
            ports=ports,
            rx_mbs=self._received.update(known_sum(r.received_bytes for r in readers.values())),
            tx_mbs=self._sent.update(known_sum(r.sent_bytes for r in readers.values())),
            sent_bytes={n: r.sent_bytes for n, r in readers.items() if r.sent_bytes is not None},
        )
