"""What two monitors must have in common for one to show what the other sees."""

import asyncio
import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterable
from importlib.metadata import version
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from gputui.actions.site import Site
from gputui.core.errors import GputuiError
from gputui.core.hostlist import THIS_HOST
from gputui.fleet.problems import LinkError
from gputui.fleet.schedulers.protocol import SchedulerError
from gputui.fleet.schedulers.slurm import Slurm
from gputui.fleet.ssh.config import Routes
from gputui.monitoring.sharing.frames import PROTOCOL, Hello

if TYPE_CHECKING:
    from gputui.fleet.schedulers.kubernetes import Kubernetes

_FLEET_KEYS = (
    "gpus_per_node",
    "pcie_width",
    "python",
    "interval_s",
    "ignore_adapters",
    "timings_dir",
)
_SCHEDULER_KEYS = ("health_taints", "dra_drivers", "rack_feature", "rack_label")


async def hello_of(site: Site) -> Hello:
    config = site.config
    settings: dict[str, object] = {"scheduler": await _scheduler(site)}
    settings |= {f"{key} under [fleet]": getattr(config.fleet, key) for key in _FLEET_KEYS}
    for key in _SCHEDULER_KEYS:
        settings[f"{key} under [scheduler]"] = getattr(config.scheduler, key)
    sections = config.model_dump(mode="json", include={"rules", "racks", "tranches"})
    settings |= {f"[{name}]": section for name, section in sections.items()}
    return Hello(version("gputui"), PROTOCOL, {k: _digest(v) for k, v in settings.items()})


def with_same_racks(site: Site, ours: Hello, theirs: Hello) -> Hello:
    """Racks in our config are no difference if the recorder has the same from the scheduler.

    That is so after `gputui init`. It reads the database.
    """
    if site.config.racks and theirs.settings.get("[racks]") == _digest({}):
        with contextlib.suppress(GputuiError):
            if site.config.rack_by_node().items() <= site.store.racks.by_node().items():
                return replace(ours, settings=ours.settings | {"[racks]": _digest({})})
    return ours


def difference(ours: Hello, theirs: Hello) -> str | None:
    """Why the recorder that said `theirs` cannot stand in for us, if it cannot."""
    if theirs.refused:
        return "the recorder admits only the database's group"
    if theirs.release != ours.release:
        return f"the recorder is gputui {theirs.release[:20]}, and this is {ours.release}"
    if theirs.protocol != ours.protocol:
        return "the recorder is another build of gputui"
    other = [name for name, each in ours.settings.items() if theirs.settings.get(name) != each]
    return f"the recorder has another {', '.join(other)}" if other else None


async def _scheduler(site: Site) -> object:
    scheduler, settings = site.scheduler, site.config.scheduler
    if scheduler is None:
        return None
    if isinstance(scheduler, Slurm):
        conf = os.environ.get("SLURM_CONF") or "/etc/slurm/slurm.conf"
        files = conf, shutil.which("sinfo", path=settings.bin_dir) or "/"
        cluster = [os.environ.get(name) for name in ("SLURM_CLUSTERS", "SLURM_CONF_SERVER")]
        return [*map(os.path.realpath, files), *cluster]
    if type(scheduler).__name__ == "Kubernetes":
        try:
            return await cast("Kubernetes", scheduler).server()
        except SchedulerError:
            return "kubernetes"
    return [scheduler.name, settings.bin_dir, settings.nodes_command, settings.jobs_command]


class Destinations:
    """Where ssh goes for each host: the name, port and proxy of every hop, but not the user."""

    def __init__(self, site: Site) -> None:
        self._routes = Routes(site.ssh.config_file)
        #: By host, as digests: a proxy's command may hold a secret.
        self.known: dict[str, str] = {THIS_HOST: THIS_HOST}

    async def resolve(self, hosts: Iterable[str]) -> None:
        await asyncio.gather(*map(self._resolve, set(hosts) - self.known.keys()))

    async def _resolve(self, host: str) -> None:
        try:
            hops = await self._routes.hops_to(host)
        except LinkError:
            hops = []
        self.known[host] = _digest(
            [(h.hostname, h.port, (h.proxy_command or "").replace(f"{h.user}@", "")) for h in hops]
        )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
