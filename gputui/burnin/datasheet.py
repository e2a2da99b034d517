"""What each GPU model is sold as. FLOP/s are dense BF16, and half of what brochures print."""

import re
from typing import NamedTuple


class Datasheet(NamedTuple):
    name: str
    tflops: float
    memory_gbs: float
    #: What healthy nodes of 8 reach in an all-reduce of 8 GB or more, without in-switch reduction.
    allreduce_busbw_gbs: float | None = None


#: Healthy pinned copies over 16 lanes, in GB/s, by PCIe generation.
PINNED_COPY_GBS = {3: 13.0, 4: 25.0, 5: 55.0}

_MODELS = (
    (r"A100-SXM4-40GB", Datasheet("A100 40 GB SXM", 312, 1555, 230)),
    (r"A100-SXM4-80GB", Datasheet("A100 80 GB SXM", 312, 2039, 230)),
    (r"A100-PCIE-40GB", Datasheet("A100 40 GB PCIe", 312, 1555)),
    (r"A100 80GB PCIe", Datasheet("A100 80 GB PCIe", 312, 1935)),
    (r"H100 PCIe", Datasheet("H100 PCIe", 756, 2000)),
    (r"H100 80GB", Datasheet("H100 SXM", 989, 3350, 370)),
    (r"\bH200$", Datasheet("H200 SXM", 989, 4800, 368)),
    (r"\bB200$", Datasheet("B200", 2250, 8000, 682)),
    (r"\bL40S$", Datasheet("L40S", 362, 864)),
)


def datasheet_of(model: str | None) -> Datasheet | None:
    """`model` is the name that NVML or torch gives. A slice of a GPU has no datasheet."""
    if model is None or "MIG" in model:
        return None
    return next((sheet for pattern, sheet in _MODELS if re.search(pattern, model)), None)
