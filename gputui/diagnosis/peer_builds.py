"""How nodes of one GPU model are usually built, so that a node with less stands out."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple, TypeVar

from gputui.diagnosis.node import Node

T = TypeVar("T", bound=Hashable)
#: A GPU model, and how many of them a node has.
Size = tuple[str | None, int | None]

_MIN_VOTES = 3
_MAJORITY = 2 / 3


class Build(NamedTuple):
    """One node's hardware and settings, or the usual one. None is unknown, or no agreement."""

    gpus: int | None = None
    gpu_links_up: int | None = None
    max_pcie_width: int | None = None
    max_pcie_gen: int | None = None
    active_ports: frozenset[str] | None = None
    port_rates: frozenset[tuple[str, float]] | None = None
    #: By GPU, since some boards mix slots by design.
    pcie_widths: tuple[int | None, ...] = ()
    power_limit_w: int | None = None
    ecc_enabled: bool | None = None
    peermem: bool | None = None
    mounts: frozenset[str] | None = None


# Most nodes are built alike. They then share one object, whose parts compare by identity.
_shared_build = functools.lru_cache(maxsize=256)(Build)


def build_of(node: Node) -> Build | None:
    health = node.health
    if health is None or health.driver != "ok":
        return None
    active = [port for port in health.ports or () if port.state == "active"]
    links_up = [gpu.gpu_links_up for gpu in health.gpus]
    mounts = health.mounts
    return _shared_build(
        gpus=len(health.gpus),
        gpu_links_up=_common(links_up) or usual(links_up, min_votes=1),
        max_pcie_width=_common([gpu.max_pcie_width for gpu in node.gpus]),
        max_pcie_gen=_common([gpu.max_pcie_gen for gpu in node.gpus]),
        active_ports=frozenset(port.name for port in active if not port.detachable),
        port_rates=frozenset((port.name, port.rate_gbps) for port in active if port.rate_gbps),
        pcie_widths=tuple(gpu.pcie_width for gpu in health.gpus),
        power_limit_w=usual((gpu.power_limit_w for gpu in node.gpus), min_votes=1),
        ecc_enabled=usual((gpu.ecc_enabled for gpu in node.gpus), min_votes=1),
        peermem=health.services.peermem,
        mounts=None if mounts is None else frozenset(m.path for m in mounts if not m.transient),
    )


def usual_builds(builds: Iterable[tuple[T, Build]]) -> dict[T, Build]:
    """The usual build of each group."""
    groups = defaultdict(list)
    for group, build in builds:
        groups[group].append(build)
    return {group: _usual_build(alike) for group, alike in groups.items()}


def usual_builds_by_size(builds: Collection[tuple[str | None, Build]]) -> dict[Size, Build]:
    """Each model's usual build, with links taken only from nodes that have as many GPUs.

    A VM with one GPU has no NVLink up, so its links cannot be compared with a whole machine's.
    """
    of_model = usual_builds(builds)
    of_size = usual_builds(((model, build.gpus), build) for model, build in builds)
    return {
        size: of_model[size[0]]._replace(gpu_links_up=own.gpu_links_up, pcie_widths=own.pcie_widths)
        for size, own in of_size.items()
    }


def _usual_build(alike: list[Build]) -> Build:
    mounts = [build.mounts for build in alike if build.mounts is not None]
    paths = Counter(path for each in mounts for path in each) if len(mounts) >= _MIN_VOTES else {}
    return Build._make(map(usual, zip(*alike, strict=True)))._replace(
        pcie_widths=tuple(map(usual, zip(*(build.pcie_widths for build in alike), strict=False))),
        mounts=frozenset(path for path, n in paths.items() if n >= _MAJORITY * len(mounts)),
    )


def usual(values: Iterable[T | None], min_votes: int = _MIN_VOTES) -> T | None:
    listed = list(values)
    if listed and listed.count(listed[0]) == len(listed):  # nearly always, and far quicker to find
        return listed[0] if len(listed) >= min_votes else None
    votes = Counter(listed)
    votes.pop(None, None)
    if not votes or votes.total() < min_votes:
        return None
    [(value, count)] = votes.most_common(1)
    return value if count >= _MAJORITY * votes.total() else None


def _common(values: list[int | None]) -> int | None:
    """Only a value that all of a node's GPUs share: some boards mix slots by design."""
    return values[0] if len(set(values)) == 1 else None


# Released names.
norms_of = usual_builds
