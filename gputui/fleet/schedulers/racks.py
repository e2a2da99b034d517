"""Which rack each node is in, from Slurm's topology and features or Kubernetes' labels. No I/O."""

import fnmatch
import re
from collections.abc import Mapping
from typing import NamedTuple

from gputui.core import hostlist
from gputui.core.errors import InputError
from gputui.core.text import clean

_MAX_NAME = 63
# A leaf switch of topology/tree, or a base block of topology/block. Larger ones hold several racks.
_LEAF = re.compile(r"^(?:SwitchName=(\S+) Level=0|BlockName=(\S+)) (?:\S+ )*?Nodes=(\S+)", re.M)
# Such as rack07, rack-a1 and rackB, but not rackmount.
_RACK_FEATURE = re.compile(r"(?i:rack)(?:[-_:=.]\w[\w.-]*|[a-zA-Z]?\d[\w.-]*|[A-Z])")
# Such as topology.kubernetes.io/rack and oci.oraclecloud.com/host.rack_id.
_RACK_LABEL = re.compile(r"(?:.*[/.])?(?:topology-)?rack(?:[-_]?(?:id|name))?", re.IGNORECASE)
#: With no label for racks, the nearest thing to one: an NVLink domain, or else a leaf switch.
NETWORK_LABELS = (
    "nvidia.com/gpu.clique",
    "cloud.google.com/gce-topology-subblock",
    "network.topology.nvidia.com/leaf",
    "topology.k8s.aws/network-node-layer-3",
)


class FoundRacks(NamedTuple):
    by_node: dict[str, str]
    #: Such as "Slurm's topology". With no rack, why there is none.
    source: str


def from_topology(output: str) -> dict[str, str]:
    """From `scontrol show topology`. A node on several switches, one a rail, goes to the first."""
    rack_of: dict[str, str] = {}
    for switch, block, nodes in _LEAF.findall(output):
        try:
            names = hostlist.expand(nodes)
        except InputError:  # such as (null), for a switch with no node yet
            continue
        for name in names:
            rack_of.setdefault(name, clean(switch or block, _MAX_NAME))
    return rack_of


def from_features(output: str, pattern: str | None = None) -> dict[str, str]:
    """From lines of a node's name and its features. `pattern` says which feature is the rack."""
    names_rack = re.compile(fnmatch.translate(pattern)) if pattern else _RACK_FEATURE
    rack_of: dict[str, str] = {}
    for line in output.splitlines():
        name, _, features = line.strip().partition(" ")
        racks = filter(names_rack.fullmatch, features.strip().replace("(null)", "").split(","))
        if hostlist.is_name(name) and (rack := next(filter(None, racks), None)):
            rack_of[name] = clean(rack, _MAX_NAME)
    return rack_of


def from_labels(labels: Mapping[str, Mapping[str, str]], key: str | None = None) -> FoundRacks:
    """From each node's labels. One label serves for all, so that racks are of one kind."""
    keys = {each for its in labels.values() for each in its}
    named = sorted(filter(_RACK_LABEL.fullmatch, keys))
    for candidates in [[key]] if key else [named, *([each] for each in NETWORK_LABELS)]:
        found = [
            FoundRacks(
                {node: clean(its[k], _MAX_NAME) for node, its in labels.items() if its.get(k)},
                f"the label {clean(k)}",
            )
            for k in candidates
        ]
        if found and (best := max(found, key=lambda each: len(each.by_node))).by_node:
            return best
    return FoundRacks({}, f"no node has {f'the label {key}' if key else 'a label for its rack'}")


def nodes_by_rack(rack_of: Mapping[str, str]) -> dict[str, list[str]]:
    racks: dict[str, list[str]] = {}
    for node, rack in rack_of.items():
        racks.setdefault(rack, []).append(node)
    return racks
