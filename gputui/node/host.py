"""The host's own metrics: CPU, RAM, disks and pressure."""

import os
import re
from typing import Any, Dict, List, Optional

from .backends import backend_of
from .files import Files
from .nvml_backend import nvswitches_on_bus
from .processes import job_of_cgroup
from .rates import Rate, known_sum
from .wire import HostMetric

Values = Dict[HostMetric, Optional[float]]

_WHOLE_DISK = re.compile(r"(nvme\d+n\d+|(sd|vd|xvd)[a-z]+)$")
_FABRICS_ARE_UP_AFTER_S = 300
_CONTAINER_MARKS = (
    "/.dockerenv",
    "/.singularity.d",
    "/run/.containerenv",
    "/run/secrets/kubernetes.io",
    "/run/systemd/container",
)
_CONTAINER_CGROUP = re.compile(r"kubepods|/docker[-/]|libpod|/lxc")


class Host:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._ticks: List[int] = []
        self._disk_reads = Rate(512 / 1e6)
        self._disk_writes = Rate(512 / 1e6)

    def describe(self) -> Dict[str, Any]:
        backend = backend_of(self._files)
        cgroups = self._files.text("/proc/self/cgroup")
        return {
            "boot_id": self._files.text("/proc/sys/kernel/random/boot_id"),
            "vendor": backend.vendor,
            "gpus_on_bus": len(backend.gpus_on_bus(self._files)),
            "nvswitches_on_bus": nvswitches_on_bus(self._files),
            "confined_to_job": job_of_cgroup(cgroups),
            "in_container": bool(_CONTAINER_CGROUP.search(cgroups))
            or any(map(self._files.exists, _CONTAINER_MARKS)),
        }

    def just_booted(self) -> bool:
        uptime_s = self._files.text("/proc/uptime").partition(".")[0]
        return uptime_s.isdigit() and int(uptime_s) < _FABRICS_ARE_UP_AFTER_S

    def sample(self) -> Values:
        values: Values = {}
        for read in (self._cpu, self._ram, self._pressure, self._disk_traffic, self._disk_space):
            try:
                values.update(read())
            except (OSError, ValueError, LookupError, ZeroDivisionError):
                continue  # an unreadable file loses only its own values
        return values

    def ram_errors(self) -> Dict[str, Optional[int]]:
        """The memory controllers' counters, which are readable even where the kernel log is not."""
        folder = "/sys/devices/system/edac/mc/"
        controllers = [folder + name for name in self._files.names(folder)]
        return {
            "ram_corrected": known_sum(self._files.number(c + "/ce_count") for c in controllers),
            "ram_uncorrected": known_sum(self._files.number(c + "/ue_count") for c in controllers),
        }

    def _cpu(self) -> Values:
        # Only the first eight columns: guest time is counted in user and nice already.
        ticks = [int(word) for word in self._files.text("/proc/stat").split(None, 9)[1:9]]
        before, self._ticks = self._ticks, ticks
        spent = [max(0, now - then) for now, then in zip(ticks, before)]
        idle, iowait, total = spent[3], spent[4], sum(spent)
        return {
            HostMetric.CPU_PCT: round(100 * (total - idle - iowait) / total, 1),
            HostMetric.IOWAIT_PCT: round(100 * iowait / total, 1),
        }

    def _ram(self) -> Values:
        kib = dict(re.findall(r"^(Mem\w+): +(\d+)", self._files.text("/proc/meminfo"), re.M))
        total, available = int(kib["MemTotal"]), int(kib["MemAvailable"])
        return {
            HostMetric.RAM_TOTAL_MIB: total // 1024,
            HostMetric.RAM_USED_MIB: (total - available) // 1024,
        }

    def _pressure(self) -> Values:
        values: Values = {}
        for resource in ("cpu", "memory", "io"):
            found = re.match(r"some avg10=([\d.]+)", self._files.text("/proc/pressure/" + resource))
            if found:
                values[HostMetric[resource.upper() + "_PRESSURE_PCT"]] = float(found.group(1))
        return values

    def _disk_traffic(self) -> Values:
        rows = [line.split() for line in self._files.text("/proc/diskstats").splitlines()]
        disks = [row for row in rows if _WHOLE_DISK.match(row[2])]
        return {
            HostMetric.DISK_READ_MBS: self._disk_reads.update(known_sum(int(d[5]) for d in disks)),
            HostMetric.DISK_WRITE_MBS: self._disk_writes.update(
                known_sum(int(d[9]) for d in disks)
            ),
        }

    def _disk_space(self) -> Values:
        disk = self._files.disk("/")
        if disk.f_flag & os.ST_RDONLY:
            return {}  # a read-only image is full by design
        used = disk.f_blocks - disk.f_bfree
        return {
            HostMetric.DISK_USED_PCT: round(100 * used / (used + disk.f_bavail), 1),
            HostMetric.DISK_FREE_MIB: disk.f_bavail * disk.f_frsize >> 20,
        }
