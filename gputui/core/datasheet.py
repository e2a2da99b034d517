"""Each GPU model's rated figures. FLOP/s are dense: half of the sparse figure in brochures."""

import re
from typing import NamedTuple


class Datasheet(NamedTuple):
    name: str
    #: In BF16, or before Ampere in FP16, as the workloads multiply. None if none is published.
    tflops: float | None
    memory_gbs: float | None
    #: What `nvlink_gpus` healthy GPUs reach in a large all-reduce, without in-switch reduction.
    allreduce_busbw_gbs: float | None = None
    #: The most GPUs of one node that NVLink or XGMI joins: by a baseboard, or by bridges if fitted.
    nvlink_gpus: int = 0
    #: Its power limit keeps sustained matrix products far under `tflops`: a T4 reaches a third.
    power_limited: bool = False
    #: What the vendor's own acceptance test asks of its tuned programs, if it publishes that.
    pass_mark_tflops: float | None = None
    pass_mark_gbs: float | None = None
    #: Its GPUs are linked each to each, with no switch, so fewer GPUs use fewer of their links.
    mesh: bool = False

    def tflops_share(self, usual: float) -> float:
        """The share of `tflops` to require of this model, when other models must reach `usual`."""
        return usual / 2 if self.power_limited else usual


#: Healthy pinned copies over 16 lanes, in GB/s, by PCIe generation. Gen6 has no published
#: measurement, and is given the share of its line rate that Gen5 reaches.
PINNED_COPY_GBS = {3: 13.0, 4: 25.0, 5: 55.0, 6: 105.0}


def _instinct(
    name: str,
    tflops: float | None,
    memory_gbs: float | None,
    allreduce_busbw_gbs: float,
    pass_mark_tflops: float | None = None,
    pass_mark_gbs: float | None = None,
) -> Datasheet:
    """The all-reduce's figure is AMD's pass mark too. One that no source confirmed is None."""
    return Datasheet(
        name,
        tflops,
        memory_gbs,
        allreduce_busbw_gbs,
        nvlink_gpus=8,
        power_limited=True,
        pass_mark_tflops=pass_mark_tflops,
        pass_mark_gbs=pass_mark_gbs,
        mesh=True,
    )


_MODELS = (
    (r"V100-SXM2", Datasheet("V100 SXM2", 125, 900, None, 8)),
    (r"V100-PCIE", Datasheet("V100 PCIe", 112, 900)),
    (r"V100S-PCIE", Datasheet("V100S PCIe", 130, 1134)),
    (r"\bT4$", Datasheet("T4", 65, 300, power_limited=True)),
    (r"A100-SXM4-40GB", Datasheet("A100 40 GB SXM", 312, 1555, 230, 8)),
    (r"A100-SXM4-80GB", Datasheet("A100 80 GB SXM", 312, 2039, 230, 8)),
    (r"A100-PCIE-40GB", Datasheet("A100 40 GB PCIe", 312, 1555, None, 2)),
    (r"A100 80GB PCIe", Datasheet("A100 80 GB PCIe", 312, 1935, None, 2)),
    (r"A800-SXM4-80GB", Datasheet("A800 80 GB SXM", 312, 2039, 153, 8)),
    (r"A800 80GB PCIe", Datasheet("A800 80 GB PCIe", 312, 1935, None, 2)),
    (r"\bA10$", Datasheet("A10", 125, 600, power_limited=True)),
    (r"\bA10G$", Datasheet("A10G", None, 600)),
    (r"\bA40$", Datasheet("A40", 150, 696, None, 2)),
    (r"\bL4$", Datasheet("L4", 121, 300, power_limited=True)),
    (r"\bL40$", Datasheet("L40", 181, 864)),
    (r"\bL40S$", Datasheet("L40S", 362, 864)),
    (r"H100 PCIe", Datasheet("H100 PCIe", 756, 2000, None, 2)),
    (r"H100 NVL", Datasheet("H100 NVL", 835, 3900, None, 2, power_limited=True)),
    (r"H100 80GB", Datasheet("H100 SXM", 989, 3350, 370, 8)),
    (r"H800 PCIe", Datasheet("H800 PCIe", 756, 2000, None, 2)),
    (r"\bH800( 80GB HBM3)?$", Datasheet("H800 SXM", 989, 3350, 160, 8)),
    (r"\bH20$", Datasheet("H20", 148, 4000, 337, 8)),
    (r"\bH20-3e$", Datasheet("H20 141 GB", 148, 4800, 337, 8)),
    (r"\bH200$", Datasheet("H200 SXM", 989, 4800, 368, 8)),
    (r"\bH200 NVL", Datasheet("H200 NVL", 835, 4800, None, 4)),
    (r"GH200 144G", Datasheet("GH200 144 GB", 989, 4800, None, 4)),
    (r"\bGH200\b", Datasheet("GH200 96 GB", 989, 4000, None, 4)),
    (r"\bB200$", Datasheet("B200", 2250, 8000, 682, 8)),
    (r"\bB300( SXM6.*)?$", Datasheet("B300", 2250, 8000, 682, 8)),
    (r"\bGB200$", Datasheet("GB200", 2500, 8000, 680, 4)),
    (r"\bGB300$", Datasheet("GB300", 2500, 8000, 680, 4)),
    (r"RTX PRO 6000 Blackwell Server Edition$", Datasheet("RTX PRO 6000 Server", None, 1597)),
    (r"RTX PRO 6000 Blackwell Max-Q", Datasheet("RTX PRO 6000 Max-Q", None, 1792)),
    (r"RTX PRO 6000 Blackwell Workstation", Datasheet("RTX PRO 6000", 504, 1792)),
    # One die, of a module's two. ROCm calls a device that may be either "MI250X/MI250".
    (r"\bMI250\b", _instinct("MI250", 181, 1600, 125)),
    (r"\bMI250X\b", _instinct("MI250X", None, 1600, 125)),
    (r"\bMI300X\b", _instinct("MI300X", 1307, 5300, 304, 552, 4177)),
    (r"\bMI325X\b", _instinct("MI325X", None, None, 304, 554)),
    (r"\bMI350X\b", _instinct("MI350X", None, None, 350)),
    (r"\bMI355X\b", _instinct("MI355X", None, None, 350, 956)),
)


def datasheet_of(model: str | None) -> Datasheet | None:
    """`model` is the name that the agent or torch gives. A part of a GPU has no datasheet."""
    if model is None or re.search(r"MIG|\b[DTQC]PX\b", model):
        return None
    return next((sheet for pattern, sheet in _MODELS if re.search(pattern, model)), None)
