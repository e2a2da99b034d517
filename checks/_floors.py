"""The minimum rates that a GPU must reach, from its datasheet if it has one."""

from typing import NamedTuple

from gputui.burnin.check import Limit
from gputui.core.datasheet import Datasheet
from gputui.core.model import Component
from gputui.core.text import figure

# Far under any GPU that torch supports, and under the smallest slice of one.
_IMPLAUSIBLE_TFLOPS, _IMPLAUSIBLE_GBS = 1.0, 20.0
# Clocks that boost beat a datasheet by a tenth at most.
_IMPLAUSIBLE_SHARE = 1.5


class Floor(NamedTuple):
    metric: str
    unit: str
    component: Component
    #: The datasheet's figure, if it has one.
    rated: float | None
    share: float
    #: The floor for a model that has no datasheet figure.
    implausible_under: float
    #: The datasheet's name for the model.
    model: str = ""

    @property
    def limit(self) -> Limit | None:
        return (
            Limit.share_of(self.share, self.rated, "datasheet", self.model) if self.rated else None
        )

    @property
    def least(self) -> float | None:
        return self.rated * self.share if self.rated else None

    def doubt(self, value: float) -> str | None:
        """Describes a value that cannot be right, but is not enough to blame a part."""
        rate = f"{figure(value)} {self.unit}"
        if self.rated is None and value < self.implausible_under:
            return f"{rate} is too slow for any GPU, though no floor is known for this one"
        if self.rated and value > self.rated * _IMPLAUSIBLE_SHARE:
            return f"{rate} is far over its datasheet's {figure(self.rated)}, so it was mismeasured"
        return None


def compute_floor(sheet: Datasheet | None, metric: str, share: float, when: str = "") -> Floor:
    rated, share = (sheet.tflops, sheet.tflops_share(share)) if sheet else (None, share)
    model = sheet.name if sheet else ""
    return Floor(metric, f"TFLOP/s{when}", Component.GPU, rated, share, _IMPLAUSIBLE_TFLOPS, model)


def memory_floor(sheet: Datasheet | None, metric: str, share: float, when: str = "") -> Floor:
    rated, model = (sheet.memory_gbs, sheet.name) if sheet else (None, "")
    return Floor(metric, f"GB/s{when}", Component.HBM, rated, share, _IMPLAUSIBLE_GBS, model)
