"""The agent's loop: one sample per tick, and a report on each change. It ends with its lease."""

import json
import os
import select
import sys
import time
from typing import Any, Dict, List, Optional, Sequence, Tuple

from .backend import SAMPLES_PER_HEALTH
from .background_call import BackgroundCall, run_all
from .bundling import Bundler
from .driver import READ_WAIT_S, Report, bare_report
from .files import Files
from .host import Host, Values
from .infiniband import Fabric, Infiniband
from .kernel_log import KernelLog
from .loaders import LoaderWatch
from .mounts import Mounts
from .ras import RasWatch
from .sampler import Sampler
from .services import Services
from .timings import TimingsFeed
from .wire import (
    MARKER,
    PAUSE,
    GpuMetric,
    HostMetric,
    interval_in,
    packed_sample,
    until_next_tick_s,
)

_ADAPTER_HUNG_AFTER_S = 30.0
# Processes' memory changes all the time, so by itself it is reported only this often.
_SAMPLES_PER_MEMORY = 60


class Agent:
    """Turns a node's readers into lines for the bastion. `gpus` has `poll` and `release`."""

    def __init__(
        self,
        files: Files,
        gpus: Any,
        ignored_adapters: Sequence[str] = (),
        timings_dir: Optional[str] = None,
        timings_every: int = 1,
        kernel_log: Any = None,
    ) -> None:
        self._gpus = gpus
        self._host = Host(files)
        self._kernel_log = kernel_log or KernelLog(files)
        self._infiniband = BackgroundCall(Infiniband(files, ignored_adapters).read)
        self._timings = TimingsFeed(files, timings_dir, timings_every) if timings_dir else None
        self._description = self._host.describe()
        self._mounts = Mounts(files)
        self._ras = RasWatch(files)
        self._loaders = LoaderWatch(files)
        self._services = Services(files, self._description["in_container"])
        self._services_needed: Optional[Tuple[bool, bool]] = None
        self._host_health: Report = {}
        self._sent: Dict[str, Report] = {}
        self._ticks = 0

    @property
    def sent_bytes(self) -> Dict[str, int]:
        return (self._infiniband.result or Fabric([], None, None)).sent_bytes or {}

    def read_ports(self) -> None:
        """Reads the ports and waits for the result, which a tick would not do."""
        run_all([self._infiniband], _ADAPTER_HUNG_AFTER_S)

    def tick(self, paused: bool, packed: bool = False) -> bytes:
        if paused:
            driver = bare_report("paused" if self._gpus.release() else "pausing")
        else:
            driver = self._gpus.poll()
        self._read_host_health(driver)
        self._ticks += 1
        fabric = self._infiniband.result or Fabric([], None, None)
        host = self._host.sample()
        host[HostMetric.INFINIBAND_RX_MBS] = fabric.rx_mbs
        host[HostMetric.INFINIBAND_TX_MBS] = fabric.tx_mbs

        lines: List[Any] = self._changed(self._inventory(driver), self._health(driver, fabric))
        # The log goes before NVML's Xids: when both report the same one, the log has more detail.
        lines.append(self._kernel_log.poll())
        lines.append(driver["xids"] and {"type": "xids", "events": driver["xids"]})
        lines.append(self._timings and self._timings.poll(driver["gpus"]))
        lines.append(self._ras.poll(driver["gpus"], time.monotonic()))
        lines.append(self._loaders.poll(driver["gpus"], time.monotonic()))
        sample = _sample(host, driver["gpus"])
        reports = b"".join(_json_line(line) for line in lines if line)
        return reports + ((packed and packed_sample(sample)) or _json_line(sample))

    def close(self) -> None:
        self._gpus.release()
        self._kernel_log.close()

    def _read_host_health(self, driver: Report) -> None:
        is_due = self._ticks % SAMPLES_PER_HEALTH == 0
        if is_due:
            run_all([self._infiniband], READ_WAIT_S)
            self._mounts.ask()
            self._host_health.update(self._host.ram_errors(), just_booted=self._host.just_booted())
        needed = _services_needed(driver["gpus"], self._description["nvswitches_on_bus"])
        if is_due or needed != self._services_needed:
            self._services_needed = needed
            self._host_health["services"] = self._services.read(*needed)

    def _inventory(self, driver: Report) -> Report:
        return dict(
            self._description,
            type="inventory",
            python="{}.{}.{}".format(*sys.version_info),
            kernel_log=self._kernel_log.source,
            driver_version=driver["version"],
            gpus=[gpu["identity"] for gpu in driver["gpus"]],
        )

    def _health(self, driver: Report, fabric: Fabric) -> Report:
        return dict(
            self._host_health,
            type="health",
            driver=driver["state"],
            driver_detail=driver["detail"],
            gpus=[gpu["health"] for gpu in driver["gpus"]],
            ports=None if self._infiniband.result is None else fabric.ports,
            mounts=self._mounts.states(),
            adapter_hung=self._infiniband.busy_for_s > _ADAPTER_HUNG_AFTER_S,
        )

    def _changed(self, *reports: Report) -> List[Report]:
        changed = [report for report in reports if self._is_news(report)]
        self._sent.update((report["type"], report) for report in changed)
        return changed

    def _is_news(self, report: Report) -> bool:
        sent = self._sent.get(report["type"])
        if sent is None or sent == report:
            return sent is None
        is_due = self._ticks % _SAMPLES_PER_MEMORY == 0
        return is_due or _without_memory(sent) != _without_memory(report)


def _without_memory(report: Report) -> Report:
    gpus = [
        dict(gpu, processes=[dict(each, memory_mib=None) for each in gpu.get("processes", ())])
        for gpu in report["gpus"]
    ]
    return dict(report, gpus=gpus)


def _json_line(message: Any) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode("ascii") + b"\n"


def _services_needed(gpus: List[Report], nvswitches: int) -> Tuple[bool, bool]:
    """Whether Fabric Manager and IMEX are needed.

    A superchip's Fabric Manager runs on its rack's switches.
    """
    in_fabric = [gpu["identity"].get("superchip") for gpu in gpus if "fabric" in gpu["health"]]
    return bool(nvswitches) or not all(in_fabric), any(in_fabric)


def _sample(host: Values, gpus: List[Report]) -> List[Optional[float]]:
    sample = [host.get(metric) for metric in HostMetric]
    for gpu in gpus:
        values = list(gpu["values"])
        if gpu["identity"].get("shares_host_memory") and gpu["health"]["state"] == "ok":
            values[GpuMetric.MEMORY_USED_MIB] = host.get(HostMetric.RAM_USED_MIB)
        sample += values
    return sample


def _serve(agent: Agent, settings: Dict[str, Any]) -> None:
    interval_s, lease_s, paused = settings["interval_s"], settings["lease_s"], settings["paused"]
    packed, bundler = settings.get("packed", False), Bundler(settings.get("bundle_ticks", 1))
    lease_ends = time.monotonic() + lease_s
    while time.monotonic() < lease_ends:
        unsent = bundler.to_send(agent.tick(paused, packed), interval_s)
        while unsent:
            # A bastion that has vanished stops reading; the lease must end us even then.
            if not select.select([], [1], [], max(0.0, lease_ends - time.monotonic()))[1]:
                return
            unsent = unsent[os.write(1, unsent[: select.PIPE_BUF]) :]
        tick_at = time.monotonic() + until_next_tick_s(interval_s)
        while select.select([0], [], [], max(0.0, tick_at - time.monotonic()))[0]:
            commands = os.read(0, 4096)
            if not commands:
                return
            paused, interval_s = commands.endswith(PAUSE), interval_in(commands, interval_s)
            lease_ends = time.monotonic() + lease_s


def main(sources: Dict[str, str]) -> None:
    settings = json.loads(sys.stdin.buffer.readline().decode("utf-8"))
    os.write(1, b"\n" + MARKER)
    agent = Agent(
        Files.of_this_host(),
        Sampler(sources),
        settings["ignored_adapters"],
        settings["timings_dir"],
        settings["timings_every"],
    )
    try:
        _serve(agent, settings)
    except (BrokenPipeError, ConnectionResetError):
        pass  # the bastion has gone, which is how an agent usually ends
    finally:
        agent.close()
