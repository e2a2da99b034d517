"""Keeps the vendors of a mixed run apart: their nodes are no peers, and cannot share a job."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gputui.burnin.check import Probe


class VendorGroup(NamedTuple):
    nodes: list[str]
    #: How many of the run's nodes are not known to be of another vendor.
    run_size: int


def vendor_groups(
    nodes: Iterable[str], probes: Mapping[str, Probe], run_size: int
) -> list[VendorGroup]:
    """`probes` are of all the nodes that answered, which include `nodes`.

    A node with no GPU goes with the largest group, where peers can show that it should have some.
    """
    known = {
        node: probe.hardware.vendor
        for node, probe in probes.items()
        if probe.hardware.gpus or probe.hardware.gpus_on_bus
    }
    counts = Counter(known.values())
    usual = max(sorted(counts), key=counts.__getitem__, default="")
    sizes = Counter(known.get(node, usual) for node in probes)
    groups: dict[str, list[str]] = {}
    for node in nodes:
        groups.setdefault(known.get(node, usual), []).append(node)
    return [VendorGroup(own, run_size - len(probes) + sizes[name]) for name, own in groups.items()]
