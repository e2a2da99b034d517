"""Each GPU's usual PCIe generation and temperature, as arrays. A node's baseline stores them."""

import math

import numpy as np

from gputui.core.model import GpuBaseline
from gputui.diagnosis.node import Node
from gputui.diagnosis.renumbering import Renumbering
from gputui.diagnosis.thermal import UsualHeat
from gputui.diagnosis.window import Floats


class GpuBaselines:
    def __init__(self, nodes: int, gpus: int) -> None:
        #: [node, GPU]: the highest PCIe generation, or NaN.
        self.pcie_gen: Floats = np.full((nodes, gpus), np.nan, dtype=np.float32)
        self.heat = UsualHeat.unknown(nodes, gpus)
        #: For each node, which baseline its rows hold: when that began, and its GPUs' UUIDs.
        self._owners: dict[int, tuple[float, tuple[str | None, ...]]] = {}

    def renumber(self, moves: Renumbering) -> None:
        self.pcie_gen, self._owners = moves.array(self.pcie_gen, np.nan), moves.keys(self._owners)
        over_mean, measured_s = self.heat
        self.heat = UsualHeat(moves.array(over_mean, np.nan, axis=1), moves.array(measured_s, 0))

    def load(self, node: Node) -> None:
        """Reads its baseline, if its GPUs are new to us or it was returned to service."""
        if self._holds(node):
            return
        self._owners[node.index] = _owner(node)
        for index in range(self.pcie_gen.shape[1]):
            past = node.baseline_of(node.gpus[index]) if index < len(node.gpus) else GpuBaseline()
            self.pcie_gen[node.index, index] = past.pcie_gen or np.nan
            self.heat.over_mean[:, node.index, index] = np.array(past.heat, dtype=float) / 1000
            self.heat.measured_s[node.index, index] = past.heat_s

    def save(self, node: Node) -> None:
        """Rounds the values, so that the baseline seldom changes and is seldom written."""
        if not self._holds(node):
            return
        rows = zip(
            node.gpus,
            self.pcie_gen[node.index].tolist(),
            (1000 * self.heat.over_mean[:, node.index].T).tolist(),
            self.heat.measured_s[node.index].tolist(),
            strict=False,
        )
        node.set_baselines(
            {
                gpu.uuid: GpuBaseline(
                    node.baseline_of(gpu).pcie_width,
                    _whole(pcie_gen),
                    node.baseline_of(gpu).links_up,
                    (_whole(core), _whole(memory)),
                    2 ** int(math.log2(measured_s)) if measured_s >= 1 else 0,
                )
                for gpu, pcie_gen, (core, memory), measured_s in rows
                if gpu.uuid
            }
        )

    def _holds(self, node: Node) -> bool:
        return self._owners.get(node.index) == _owner(node)


def _owner(node: Node) -> tuple[float, tuple[str | None, ...]]:
    return node.baseline.since, tuple(gpu.uuid for gpu in node.gpus)


def _whole(value: float) -> int | None:
    return None if math.isnan(value) else round(value)
