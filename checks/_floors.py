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
# A vendor's pass mark for matrix products is near what a healthy GPU sustains. Where there is none,
# a healthy GPU sustains about two thirds of its datasheet.
_DATASHEET_OVER_PASS_MARK = 1.5


class Floor(NamedTuple):
    metric: str
    unit: str
    component: Component
    #: The vendor's pass mark, or else the datasheet's figure, if it has one.
    rated: float | None
    share: float
    #: The floor for a model that has no datasheet figure.
    implausible_under: float
    #: The datasheet's name for the model.
    model: str = ""
    #: The datasheet's figure, which no GPU can be far over.
    peak: float | None = None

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
        if self.peak and value > self.peak * _IMPLAUSIBLE_SHARE:
            return f"{rate} is far over its datasheet's {figure(self.peak)}, so it was mismeasured"
        return None


def compute_floor(sheet: Datasheet | None, metric: str, share: float, when: str = "") -> Floor:
    floor = Floor(metric, f"TFLOP/s{when}", Component.GPU, None, share, _IMPLAUSIBLE_TFLOPS)
    if sheet is None:
        return floor
    if sheet.pass_mark_tflops:
        share *= _DATASHEET_OVER_PASS_MARK
    else:
        share = sheet.tflops_share(share)
    return _rated(floor._replace(share=share), sheet.name, sheet.tflops, sheet.pass_mark_tflops)


def memory_floor(sheet: Datasheet | None, metric: str, share: float, when: str = "") -> Floor:
    floor = Floor(metric, f"GB/s{when}", Component.HBM, None, share, _IMPLAUSIBLE_GBS)
    return _rated(floor, sheet.name, sheet.memory_gbs, sheet.pass_mark_gbs) if sheet else floor


def _rated(floor: Floor, name: str, peak: float | None, pass_mark: float | None) -> Floor:
    model = f"the vendor's pass mark for {name}" if pass_mark else name
    return floor._replace(rated=pass_mark or peak, model=model, peak=peak)
