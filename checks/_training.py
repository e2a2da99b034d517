"""What the checks that train the tiny transformer share."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated

from pydantic import Field

from gputui.burnin.check import Lab, Setup

#: One loss for each step. None is NaN or infinity.
Losses = Sequence[float | None]

Seed = Annotated[int, Field(ge=0, description="Decides the weights and the data")]
Tolerance = Annotated[
    float, Field(gt=0, lt=1, description="The share by which a step's loss may be off")
]


def deviations(losses: Losses, known: Losses) -> list[float]:
    """Each step's distance from the known loss, as a share of it."""
    return [
        abs(loss / expected - 1) if loss is not None and expected else math.inf
        for loss, expected in zip(losses, known, strict=True)
    ]


def first_deviation(
    losses: Losses, known: Losses, tolerance: float, first_step: int = 0
) -> str | None:
    """Describes the first step at which `losses` leave the known curve. None if they never do."""
    for step, deviation in enumerate(deviations(losses, known)):
        if deviation > tolerance:
            found, expected = loss_text(losses[step]), loss_text(known[step])
            return f"the loss at step {first_step + step + 1} is {found}, not {expected}"
    return None


def loss_text(loss: float | None) -> str:
    return "NaN" if loss is None else f"{loss:.6g}"


def points(losses: Losses) -> list[tuple[float, float]]:
    return [(step, loss) for step, loss in enumerate(losses, 1) if loss is not None]


def device_count(lab: Lab | Setup, node: str) -> int:
    return len(lab.probes[node].cuda_devices) or 1


def by_backend(lab: Lab | Setup, nodes: Iterable[str]) -> list[list[str]]:
    """Groups nodes with GPUs and nodes without, since NCCL and gloo cannot share one job."""
    kinds: dict[bool, list[str]] = {}
    for node in nodes:
        kinds.setdefault(bool(lab.probes[node].cuda_devices), []).append(node)
    return list(kinds.values())
