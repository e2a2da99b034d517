"""A job's request, each rank's measurements, and the resulting plan. The decisions are pure."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

#: Best first, each with the compute capability from which tensor cores run it.
FORMATS = {"fp8": (8, 9), "bf16": (8, 0), "fp16": (7, 0), "fp32": (0, 0)}
#: The best format that AMD's matrix cores run, by the start of an architecture's name. The first
#: match counts. ROCm's "capability" is that name's digits, and says nothing of formats.
_AMD_FORMATS = {
    "gfx94": "fp8",
    "gfx95": "fp8",
    "gfx12": "fp8",
    "gfx908": "bf16",
    "gfx90a": "bf16",
    "gfx90": "fp32",
    "gfx10": "fp32",
    "": "bf16",
}
#: Torch's names for e4m3 and e5m2. MI300 has its own kind, whose e4m3 ends at 240 and not 448.
_OCP_FP8 = ("float8_e4m3fn", "float8_e5m2")
_FNUZ_FP8 = ("float8_e4m3fnuz", "float8_e5m2fnuz")
#: FP8 is for matrix products alone. What lies between them is BF16.
AUTOCAST_DTYPES = {"fp8": "bfloat16", "bf16": "bfloat16", "fp16": "float16"}
_SCRIPT_MUST = {
    "fp8": " The script must convert its linear layers, or it runs in bf16.",
    "fp16": " The script must scale its loss.",
}
_MOST_SUGGESTIONS = 8


class PlanError(RuntimeError):
    """No plan is possible. Every rank raises it, with the same cause and fix."""


@dataclass(frozen=True)
class Request:
    """What must be the same on every rank."""

    global_batch: int
    world_size: int
    formats: tuple[str, ...] = tuple(FORMATS)
    min_micro_batch: int = 1
    sharded: bool = False
    can_checkpoint: bool = False

    def __post_init__(self) -> None:
        require_count("global_batch", self.global_batch)
        require_count("min_micro_batch", self.min_micro_batch)
        if not self.formats or not set(self.formats) <= set(FORMATS):
            raise PlanError(f"formats must be some of {_listed(FORMATS)}, not {self.formats}.")

    def micro_batches(self) -> list[int]:
        """The sizes that keep the global batch exact, smallest first."""
        share, rest = divmod(self.global_batch, self.world_size)
        if rest or share < self.min_micro_batch:
            raise PlanError(self._why_inexact())
        return [size for size in _divisors(share) if size >= self.min_micro_batch]

    def _why_inexact(self) -> str:
        batch, world, least = self.global_batch, self.world_size, self.min_micro_batch
        worlds = [size for size in _divisors(batch) if batch // size >= least]
        nearest = sorted(sorted(worlds, key=lambda size: abs(size - world))[:_MOST_SUGGESTIONS])
        batches = sorted({max(batch // world + up, least) * world for up in (0, 1)})
        return (
            f"A global batch of {batch} cannot be split evenly over a world size of {world}"
            + (f", with {least} samples or more each. " if least > 1 else ". ")
            + (f"Use a world size of {_listed(nearest)}; or " if nearest else "Use ")
            + f"a global batch of {_listed(batches)}."
        )


@dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int]
    budget_bytes: int
    #: On ROCm, such as gfx942.
    architecture: str | None = None

    @property
    def best_format(self) -> str:
        if self.architecture is None:
            return next(name for name, least in FORMATS.items() if least <= self.capability)
        return next(f for start, f in _AMD_FORMATS.items() if self.architecture.startswith(start))

    @property
    def fp8_types(self) -> tuple[str, str]:
        return _FNUZ_FP8 if (self.architecture or "").startswith("gfx94") else _OCP_FP8


@dataclass(frozen=True)
class Fit:
    """What one rank's probe found."""

    #: The largest micro-batch that ran within the budget, as did every smaller one. 0 if none did.
    micro_batch: int
    #: Both are None if the device ran out of memory before anything was measured.
    fixed_bytes: int | None = None
    sample_bytes: int | None = None


@dataclass(frozen=True)
class Footprint:
    """The bytes of an unsharded model that do not grow with the batch."""

    weights: int
    gradients: int
    optimizer_state: int
    optimizer_scratch: int
    #: The weights that FSDP holds whole at once.
    gathered: int

    def resident(self, request: Request) -> int:
        state = self.weights + self.gradients + self.optimizer_state
        if request.sharded:
            return state // request.world_size + 2 * self.gathered  # and their gradients
        return state + (self.gradients if request.world_size > 1 else 0)  # DDP's buckets

    def scratch(self, request: Request) -> int:
        return self.optimizer_scratch // (request.world_size if request.sharded else 1)


@dataclass(frozen=True)
class Plan:
    global_batch: int
    world_size: int
    micro_batch: int
    accumulation: int
    checkpointing: bool
    format: str
    #: These two are those of the rank that limits the micro-batch.
    fixed_bytes: int
    sample_bytes: int
    reasons: tuple[str, ...]
    #: If the format is fp8, the names in torch of the e4m3 and e5m2 types that the devices run.
    fp8_types: tuple[str, str] | None = None

    def __str__(self) -> str:
        sums = (
            f"Global batch {self.global_batch} = world size {self.world_size}"
            f" x micro-batch {self.micro_batch} x accumulation {self.accumulation}"
        )
        return "\n  ".join([sums, *self.reasons])

    def samples(self, position: int, rank: int) -> list[range]:
        """A rank's micro-batches, in the step that starts at this global sample position."""
        share = self.micro_batch * self.accumulation
        first = position + rank * share
        starts = range(first, first + share, self.micro_batch)
        return [range(start, start + self.micro_batch) for start in starts]

    def autocast(self) -> torch.autocast:
        return autocast(self.format, "cuda")  # a CPU is given fp32, which casts nothing

    def apply_checkpointing(self, blocks: Iterable[torch.nn.Module]) -> None:
        """Does nothing unless the plan calls for it."""
        if self.checkpointing:
            checkpoint_blocks(blocks)


def autocast(number_format: str, device_type: str) -> torch.autocast:
    import torch

    if number_format not in AUTOCAST_DTYPES:
        return torch.autocast(device_type, enabled=False)
    return torch.autocast(device_type, getattr(torch, AUTOCAST_DTYPES[number_format]))


def checkpoint_blocks(blocks: Iterable[torch.nn.Module]) -> None:
    """Checkpoints in place, with no wrapper module, so that saved names stay the same."""
    from torch.utils.checkpoint import checkpoint

    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise PlanError(f"{name} must be a whole number above 0, not {value!r}.")


def whole_bytes(name: str, value: float) -> int:
    """Validates a size, which is often a float such as 80e9 or a share of a GPU's memory."""
    if not isinstance(value, float) or not 1 <= value < math.inf:
        require_count(name, value)
    return int(value)


def common_request(requests: Sequence[Request]) -> Request:
    for rank, request in enumerate(requests):
        for field in fields(Request):
            first, other = getattr(requests[0], field.name), getattr(request, field.name)
            if first != other:
                raise PlanError(
                    f"{field.name} is {first} on rank 0 but {other} on rank {rank}."
                    " Give every rank the same arguments."
                )
    return requests[0]


def choose_format(request: Request, devices: Sequence[Device]) -> tuple[str, str]:
    """The best allowed format that every device runs, and why."""
    rank, weakest = min(enumerate(devices), key=lambda pair: FORMATS[pair[1].best_format])
    best, lack = weakest.best_format, f"{weakest.name} on rank {rank} has no tensor cores for"
    if best == "fp8" and len({device.fp8_types for device in devices}) > 1:
        best, lack = "bf16", "the devices have different types for"
    allowed = [name for name in FORMATS if name in request.formats]
    lacking = [name for name in allowed if FORMATS[name] > FORMATS[best]]
    if lacking == allowed:
        raise PlanError(f"{lack} {_listed(lacking)}. Add {best!r} to formats.")
    chosen = allowed[len(lacking)]
    why = f"{lack} {_listed(lacking)}" if lacking else "the best allowed, and every device runs it"
    must = _SCRIPT_MUST.get(chosen, "")
    if chosen == "fp8" and weakest.fp8_types == _FNUZ_FP8:
        must += f" {weakest.name} runs only {_listed(_FNUZ_FP8)}."
    return chosen, f"{chosen}: {why}.{must}"


def search(
    sizes: Sequence[int],
    working_bytes: Callable[[int], int | None],
    resident: int,
    scratch: int,
    budget: int,
) -> Fit:
    """Tries sizes from the smallest up, until one does not fit or is forecast not to.

    `working_bytes` is the peak of a forward and backward pass, or None if memory ran out. A line
    through two small batches would not do: their peak often lies where the batch plays no part.
    """
    fit = Fit(0)
    last_size = last_bytes = sample_bytes = 0
    for size in _at_most_doubling(sizes):
        forecast = last_bytes + sample_bytes * (size - last_size)
        # The line to the first size starts at 0, so its slope includes fixed costs.
        if last_size > sizes[0] and resident + forecast > budget:
            break
        measured = working_bytes(size)
        if measured is None:
            break
        sample_bytes = max(measured - last_bytes, 0) // (size - last_size)
        need = resident + max(measured, scratch)  # activations are gone when the optimizer runs
        if need > budget:
            return fit if fit.micro_batch else Fit(0, need - sample_bytes * size, sample_bytes)
        largest_exact = size if size in sizes else fit.micro_batch
        fit = Fit(largest_exact, max(need - sample_bytes * size, 0), sample_bytes)
        last_size, last_bytes = size, measured
    return fit


def _at_most_doubling(sizes: Sequence[int]) -> Iterator[int]:
    """Adds sizes in between: a host that is asked for far too much may kill the process."""
    last = sizes[0]
    for size in sizes:
        while 2 * last < size:
            last *= 2
            yield last
        last = size
        yield size


def needs_checkpointing(request: Request, plain: Sequence[Fit]) -> bool:
    """Only if nothing fits without it: unlike accumulation, it costs a second forward pass."""
    return request.can_checkpoint and not all(fit.micro_batch for fit in plain)


def decide(
    request: Request, devices: Sequence[Device], fits: Sequence[Fit], checkpointing: bool
) -> Plan:
    """`devices` and `fits` are in the order of ranks."""
    sizes = request.micro_batches()
    number_format, why_format = choose_format(request, devices)
    rank = min(range(len(fits)), key=lambda r: (fits[r].micro_batch, devices[r].budget_bytes))
    fit, device = fits[rank], devices[rank]
    where = f"{device.name} on rank {rank}, with a budget of {_size(device.budget_bytes)}"
    if fit.fixed_bytes is None or fit.sample_bytes is None:
        if request.sharded:
            raise PlanError(
                f"The probe ran out of memory on {where}. It holds the unsharded weights, so more"
                " ranks would not help. Free some memory, or choose the micro-batch yourself."
            )
        raise PlanError(_why_no_room(request, where, "the probe ran out of memory"))
    cost = f"{_size(fit.fixed_bytes)} fixed and {_size(fit.sample_bytes)} a sample"
    if not fit.micro_batch:
        raise PlanError(_why_no_room(request, where, f"it takes {cost}"))
    larger = [size for size in sizes if size > fit.micro_batch]
    limit = f"the next exact size, {larger[0]}, does not fit" if larger else "a whole share fits"
    why_checkpointing = (
        f"Checkpointing: without it, a micro-batch of {sizes[0]} does not fit."
        if checkpointing
        else "No checkpointing: the model fits without it."
    )
    return Plan(
        global_batch=request.global_batch,
        world_size=request.world_size,
        micro_batch=fit.micro_batch,
        accumulation=sizes[-1] // fit.micro_batch,
        checkpointing=checkpointing,
        format=number_format,
        fixed_bytes=fit.fixed_bytes,
        sample_bytes=fit.sample_bytes,
        reasons=(
            why_format,
            f"Micro-batch {fit.micro_batch}: {limit} {where} ({cost}).",
            why_checkpointing,
        ),
        fp8_types=device.fp8_types if number_format == "fp8" else None,
    )


def _why_no_room(request: Request, where: str, evidence: str) -> str:
    fixes = [
        *([] if request.can_checkpoint else ["give `blocks` to checkpoint"]),
        "shard over more ranks" if request.sharded else "shard the model",
        "use smaller samples",
    ]
    return (
        f"A micro-batch of {request.micro_batches()[0]} does not fit {where}"
        f"{', even with checkpointing' if request.can_checkpoint else ''}: {evidence}."
        f" Free some memory, {_listed(fixes)}."
    )


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _listed(items: Iterable[object]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} or {last}" if others else last


def _size(count: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"
