"""Whether a model fits a pool, at what precision, and which pool should serve it."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Precision(NamedTuple):
    name: str
    #: For each weight, and for each number in the KV cache.
    weight_bytes: float
    cache_bytes: float


_BF16, _FP8, _INT4 = Precision("bf16", 2, 2), Precision("fp8", 1, 1), Precision("int4", 0.5, 2)
#: By the narrowest float that a GPU's tensor cores run. The integer ones hold weights alone.
PRECISIONS = {
    "fp16": (Precision("fp16", 2, 2),),
    "bf16": (_BF16, Precision("int8", 1, 2), _INT4),
    "fp8": (_BF16, _FP8, _INT4._replace(cache_bytes=1)),
    "fp4": (_BF16, _FP8, Precision("fp4", 0.5, 1)),
}
_FAMILIES = {
    "fp4": r"G?B[123]00|Blackwell|RTX 50[5-9]0|MI35[05]X?",
    "fp8": r"G?H[128]00|H20|L4|L[24]0S?|Ada|RTX 40[5-9]0|MI30[08][AX]?|MI325X?",
    "bf16": r"A[18]00|A10G?|A16|A[34]0|A[456]000|RTX 30[5-9]0|MI100|MI2[15]0X?",
    "fp16": r"V100S?|T4",
}
#: Llama 3's sizes in billions, and their layers.
TYPICAL_LAYERS = {1: 16, 3: 28, 8: 32, 70: 80, 405: 126}


class Pool(NamedTuple):
    """GPUs of one model. The figures are those of one GPU, and None is unknown."""

    name: str
    #: A key of PRECISIONS.
    format: str | None = None
    nodes: tuple[str, ...] = ()
    tflops: float | None = None
    rated_tbs: float | None = None
    price: float | None = None
    bandwidth_tbs: float | None = None
    memory_gb: float | None = None

    @property
    def precisions(self) -> tuple[Precision, ...]:
        """Every GPU runs fp16."""
        return PRECISIONS[self.format or "fp16"]

    @property
    def price_per_tbs(self) -> float | None:
        """Never from the rated bandwidth, by which the dearer pool can look the cheaper."""
        return self.price / self.bandwidth_tbs if self.price and self.bandwidth_tbs else None


class Demand(NamedTuple):
    params_b: float
    context: float
    sequences: float
    replica_gpus: float
    layers: float
    kv_width: float
    usable: float

    def weights_gb(self, precision: Precision) -> float:
        return self.params_b * precision.weight_bytes

    def cache_gb(self, precision: Precision) -> float:
        """A key and a value, for each layer and token."""
        numbers = 2 * self.layers * self.kv_width * self.context * self.sequences
        return numbers * precision.cache_bytes / 1e9


class Fit(NamedTuple):
    pool: Pool
    precision: Precision
    gpus: int
    weights_gb: float
    cache_gb: float
    #: Of the usable memory.
    filled: float

    def tokens_per_s(self, demand: Demand) -> float | None:
        """An upper limit: each step of decoding reads the weights and the whole cache."""
        if self.pool.bandwidth_tbs is None:
            return None
        steps = self.gpus * self.pool.bandwidth_tbs * 1000 / (self.weights_gb + self.cache_gb)
        return steps * demand.sequences

    def price_per_million(self, demand: Demand) -> float | None:
        rate, price = self.tokens_per_s(demand), self.pool.price
        return self.gpus * price * 1e6 / (3600 * rate) if rate and price else None


def format_of(model: str) -> str | None:
    found = (name for name, words in _FAMILIES.items() if re.search(rf"(?i)\b({words})\b", model))
    return next(found, None)


def typical_layers(params_b: float) -> int:
    sizes, layers = np.log(list(TYPICAL_LAYERS)), list(TYPICAL_LAYERS.values())
    return round(float(np.interp(math.log(params_b), sizes, layers)))


def typical_kv_width(params_b: float) -> int:
    """Every Llama 3 has 8 KV heads, and those of the 1B are half the size."""
    return 8 * (64 if params_b < 2 else 128)


def fit(pool: Pool, demand: Demand) -> Fit | None:
    """The widest precision that fits, on the fewest GPUs. Heads are split by powers of two."""
    if pool.memory_gb is None:
        return None
    room_gb = pool.memory_gb * demand.usable
    for precision in pool.precisions:
        weights_gb, cache_gb = demand.weights_gb(precision), demand.cache_gb(precision)
        need = (weights_gb + cache_gb) / room_gb
        gpus = 1 << max(0, math.ceil(need - 1e-9) - 1).bit_length()
        if gpus <= demand.replica_gpus:
            return Fit(pool, precision, gpus, weights_gb, cache_gb, need / gpus)
    return None


def fits(pools: Iterable[Pool], demand: Demand) -> list[Fit]:
    """Best first: the widest precision, then the cheapest token, then the fewest GPUs."""
    return sorted(
        filter(None, (fit(pool, demand) for pool in pools)),
        key=lambda each: (
            -each.precision.weight_bytes,
            each.price_per_million(demand) or math.inf,
            each.gpus,
            -(each.pool.bandwidth_tbs or 0),
        ),
    )
