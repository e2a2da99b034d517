"""Records what a check judged a figure against, for `CheckResult.judged_by`."""

import math
from typing import NamedTuple

from pydantic import BaseModel

from gputui.core.check_results import CheckResult, Relation, Threshold, ThresholdSource
from gputui.core.text import figure


class Limit(NamedTuple):
    """A number that a figure must reach or stay under, and where it came from."""

    amount: float
    source: ThresholdSource
    basis: str = ""

    @classmethod
    def share_of(cls, share: float, whole: float, source: ThresholdSource, of: str = "") -> "Limit":
        return cls(whole * share, source, f"{share:.0%} of {figure(whole)}" + f" ({of})" * bool(of))

    @classmethod
    def setting(cls, settings: BaseModel, name: str) -> "Limit":
        given = name in settings.model_fields_set
        return cls(getattr(settings, name), "suite" if given else "default", name)

    def floor(
        self, metric: str, value: float, gpu: int | None = None, device: str | None = None
    ) -> Threshold:
        """The value must be at least this."""
        return self._applied(metric, value, "at least", value >= self.amount, gpu, device)

    def ceiling(self, metric: str, value: float, gpu: int | None = None) -> Threshold:
        """The value must be at most this."""
        return self._applied(metric, value, "at most", value <= self.amount, gpu, None)

    def _applied(
        self,
        metric: str,
        value: float,
        relation: Relation,
        met: bool,
        gpu: int | None,
        device: str | None,
    ) -> Threshold:
        return Threshold(
            metric=metric,
            value=float(value) if math.isfinite(value) else None,
            relation=relation,
            limit=float(self.amount),
            met=bool(met),
            source=self.source,
            basis=self.basis,
            gpu=gpu,
            device=device,
        )


#: For a count of errors.
NONE_ALLOWED = Limit(0, "check")


def with_floors(result: CheckResult) -> CheckResult:
    """Records the `floors` of a check that does not say where they came from."""
    if any(each.source != "peers" for each in result.thresholds or ()):
        return result
    return result.judged_by(
        *(
            Limit(least, "check").floor(metric, result.metrics[metric])
            for metric, least in result.floors.items()
            if metric in result.metrics and math.isfinite(least)
        )
    )
