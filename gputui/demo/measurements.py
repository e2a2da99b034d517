"""What each check's workload would report on a simulated node."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gputui.core.vendors import vendor_named
from gputui.demo.builds import BUILDS, Build
from gputui.demo.hardware import BUSES
from gputui.demo.scenario import GPUS, FaultKind, NodePlan

Record = dict[str, Any]

#: Of the memory's bandwidth.
DECODE_SHARE = 0.885


@dataclass
class SimulatedStep:
    """One node's part in one step."""

    node: NodePlan
    #: All the nodes of its job.
    group: list[NodePlan]
    settings: dict[str, Any]
    ranks: int
    chance: random.Random

    @property
    def build(self) -> Build:
        return BUILDS[self.node.vendor]

    def about(self, value: float) -> float:
        return value * self.chance.gauss(1, 0.012)

    def suffers(self, kind: FaultKind, gpu: int) -> bool:
        return any((fault.kind, fault.gpu) == (kind, gpu) for fault in self.node.faults)

    def pace(self, gpu: int) -> float:
        return 0.7 if self.suffers("slow-clock", gpu) or self.suffers("hot-hbm", gpu) else 1.0


def _each_gpu(
    measure: Callable[[SimulatedStep, int], Record],
) -> Callable[[SimulatedStep], list[Record]]:
    return lambda run: [{"gpu": gpu, **measure(run, gpu)} for gpu in range(GPUS)]


def _probe(run: SimulatedStep) -> list[Record]:
    return [
        {
            "torch": "simulated",
            "torch_runtime": vendor_named(run.node.vendor).torch_runtime,
            "cuda_devices": [run.build.model] * GPUS,
            "device_ids": [{"pci": f"0000:{bus:02x}:00.0"} for bus in BUSES],
            "cores": 112,
        }
    ]


def _stress(run: SimulatedStep, gpu: int) -> Record:
    return {
        "tflops": run.about(run.build.tflops * run.pace(gpu)),
        "products": round(600 * run.settings["seconds"]),
        "wrong_products": 17 * run.suffers("wrong-results", gpu),
        "nonfinite_products": 0,
        "digest": "simulated",
        "platform": run.build.model,
    }


def _memory(run: SimulatedStep, gpu: int) -> Record:
    return {
        "tested_bytes": int(run.build.memory_bytes * run.settings["share"]),
        "total_bytes": run.build.memory_bytes,
        "copy_gbs": run.about(run.build.memory_gbs),
        "wrong_words": 0,
    }


def _pcie(run: SimulatedStep, gpu: int) -> Record:
    gbs = 27 if run.suffers("narrow-link", gpu) else 54
    return {
        "to_gpu_gbs": run.about(gbs),
        "from_gpu_gbs": run.about(gbs),
        "copies": 400,
        "wrong_copies": 0,
    }


def _roofline(run: SimulatedStep, gpu: int) -> Record:
    roof, intensities = run.build.tflops * run.pace(gpu), (2.0**power for power in range(13))
    return {
        "points": [[i, run.about(min(roof, i * run.build.memory_gbs / 1000))] for i in intensities]
    }


def _serving(run: SimulatedStep, gpu: int) -> Record:
    return {
        "prefill_tokens_per_s": run.about(1.3e6 * run.pace(gpu)),
        "prefill_tflops": run.about(560 * run.pace(gpu)),
        "decode_tokens_per_s": run.about(5.8e4),
        "decode_gbs": run.about(DECODE_SHARE * run.build.memory_gbs),
        "decode_error": 0.001,
        "cache_limit_bytes": int(0.95 * run.build.memory_bytes),
        "cache_bytes_per_token": 16_384,
    }


def _all_reduce(run: SimulatedStep) -> list[Record]:
    cables = {fault.kind for node in run.group for fault in node.faults} & {
        "weak-cable",
        "bad-cable",
    }
    busbw_gbs = run.about(run.build.busbw_gbs if len(run.group) == 1 else 168 if cables else 365)
    return [{"rank": rank, "busbw_gbs": busbw_gbs, "wrong": 0} for rank in range(run.ranks)]


def _losses(steps: int) -> list[float]:
    return [1.1 + 3.1 * math.exp(-step / 12) for step in range(steps)]


def _known_loss(run: SimulatedStep) -> list[Record]:
    losses = _losses(run.settings["steps"])
    curves = [
        {
            "gpu": gpu,
            "losses": [
                x * (1 + 3e-4 * n * run.suffers("wrong-results", gpu)) for n, x in enumerate(losses)
            ],
        }
        for gpu in range(GPUS)
    ]
    return curves if run.settings["together"] else [{"losses": losses, "reference": True}, *curves]


def _reshard(run: SimulatedStep) -> list[Record]:
    state = {"model_sha256": "simulated", "optimizer_sha256": "simulated", "loss": 3.2}
    return [state | {"next_weights_difference": 6e-8}] * run.ranks


def _elastic(run: SimulatedStep) -> list[Record]:
    steps, roles = run.settings["steps"], run.settings["roles"]
    losses = _losses(3 * steps)
    # The role that is there in each phase, beside the one that stays.
    present = ("leaves", None, "joins")
    share = len(next(iter(roles.values())))
    records = [
        {
            "phase": phase,
            "world": share * (2 if other else 1),
            "losses": losses[phase * steps : (phase + 1) * steps],
            "samples": [96] * steps,
        }
        for phase, other in enumerate(present)
        for role, devices in roles.items()
        if role in ("stays", other)
        for _ in devices
    ]
    return [{"losses": losses}, *records]


def _storage(run: SimulatedStep) -> list[Record]:
    size_bytes = run.settings["size_bytes"]
    gbs = 2.2 if run.settings["meeting"] else 6.0
    write_s, read_s = (run.about(size_bytes / 1e9 / rate) for rate in (gbs, 1.6 * gbs))
    return [
        {
            "size_bytes": size_bytes,
            "write_s": write_s,
            "read_s": read_s,
            "damaged_blocks": 0,
            "in_step": True,
        }
    ]


def _coldstart(run: SimulatedStep) -> list[Record]:
    copies = [
        {"gpu": gpu, "gbs": _pcie(run, gpu)["to_gpu_gbs"], "intact": True} for gpu in range(GPUS)
    ]
    return [{"read_gbs": run.about(5.5), "intact": True, "copies": copies}]


WORKLOADS: dict[str, Callable[[SimulatedStep], list[Record]]] = {
    "probe": _probe,
    "stress": _each_gpu(_stress),
    "memory": _each_gpu(_memory),
    "pcie": _each_gpu(_pcie),
    "roofline": _each_gpu(_roofline),
    "serving": _each_gpu(_serving),
    "nccl": _all_reduce,
    "known_loss": _known_loss,
    "reshard": _reshard,
    "elastic": _elastic,
    "storage": _storage,
    "coldstart": _coldstart,
    "dataloader": lambda trial: [
        {"samples": round(trial.about(84_000)), "seconds": 20, "workers": 14}
    ],
}


def dcgm_output() -> Record:
    results = [{"entity_group": "GPU", "entity_id": gpu, "status": "Pass"} for gpu in range(GPUS)]
    tests = [
        {"name": name, "results": results, "test_summary": {"status": "Pass"}}
        for name in ("software", "memory", "pcie", "diagnostic", "targeted_power")
    ]
    return {"DCGM Diagnostic": {"test_categories": [{"category": "Simulated", "tests": tests}]}}


# Released names.
Trial = SimulatedStep
