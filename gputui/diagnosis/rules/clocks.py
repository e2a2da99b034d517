"""A GPU whose clock is held down by its power supply, or is slower than its peers'."""

from dataclasses import replace

import numpy as np

from gputui.core.model import Component, Remedy, Severity
from gputui.diagnosis.latch import Verdicts
from gputui.diagnosis.rule import Rule, Threshold
from gputui.diagnosis.rule_set import RuleSet
from gputui.diagnosis.thermal import (
    MAX_POWER_RATIO,
)
from gputui.diagnosis.trend import ANY_SLOWDOWN, HARDER_WORK, Place, Snapshot, Trend
from gputui.node.wire import GpuMetric, ThrottleReason

#: A GPU's power brake is on, or it is in hardware slowdown with no cause given for at least 3
#: samples. Only the power brake is certain.
POWER_BRAKE = Rule(
    "hardware-slowdown",
    Severity.CRITICAL,
    Component.POWER,
    "Drain it, and have its power supplies checked.",
    remedy=Remedy.REPAIR,
    certain=True,
)
#: A busy GPU's clock is well below its peers', unless it is power-capped at 87% or more of their
#: power, or at an unknown power. If it is capped at under two thirds of their power, it need not be
#: a statistical outlier; if its clocks were set by hand, the remedy is `tell-site`.
SLOW_CLOCK = Rule(
    "slow-clock",
    Severity.WARNING,
    Component.GPU,
    "Drain it: it slows its job down. Then compare its power limit and clocks with its peers'.",
    remedy=Remedy.DRAIN,
    threshold=Threshold(15, "% below its peers' clock"),
)

# Across thousands of GPUs a robust z of 3.5 fires all day.
_MIN_Z = 6


def _power_brake(fleet: Snapshot) -> Verdicts:
    # The general flag is also set for heat, which has rules of its own.
    slowed = fleet.throttled_by(ThrottleReason.HARDWARE_SLOWDOWN) & ~fleet.throttled_by(
        ThrottleReason.HARDWARE_THERMAL | ThrottleReason.THERMAL
    )
    # With no cause given, it may be the flicker of a clock that is changing.
    braked = fleet.throttled_by(ThrottleReason.POWER_BRAKE)
    return Verdicts(braked | slowed, fleet.knows(GpuMetric.HOLDBACK), momentary=~braked)


def _brake_rule(fleet: Snapshot, place: Place) -> Rule:
    """If the GPU gives no cause for its slowdown, power is only a guess."""
    return replace(POWER_BRAKE, certain=bool(fleet.throttled_by(ThrottleReason.POWER_BRAKE)[place]))


def _describe_slowdown(fleet: Snapshot, place: Place) -> list[str]:
    if fleet.throttled_by(ThrottleReason.POWER_BRAKE)[place]:
        return ["has its power brake on", fleet.clock(place), fleet.power(place)]
    return [f"{fleet.clock(place)}: hardware slowdown", fleet.power(place)]


def _slow_clock(fleet: Snapshot) -> Verdicts:
    median, sigma = fleet.peers(GpuMetric.CLOCK_MHZ)
    power_w, peers_w = fleet[GpuMetric.POWER_W], fleet.peers(GpuMetric.POWER_W).median
    capped = fleet.throttled_by(ThrottleReason.POWER_CAP)
    # Capped while it draws about what its peers do, it has more work to do, and is healthy.
    # So it may be if its power is unknown, as that of an MI250's second die is.
    may_be_capped = capped | ~fleet.knows(GpuMetric.HOLDBACK)
    at_full_load = may_be_capped & ~(HARDER_WORK * power_w < peers_w)
    # Clocks vary widely among capped peers. That cannot explain a cap at far less power.
    noise_mhz = np.where(capped & (MAX_POWER_RATIO * power_w < peers_w), 0, _MIN_Z * sigma)
    limit_mhz = fleet.settings.threshold(SLOW_CLOCK) / 100 * median
    slow = -fleet.excess(GpuMetric.CLOCK_MHZ) >= np.maximum(limit_mhz, noise_mhz)
    judged = fleet.comparable(GpuMetric.CLOCK_MHZ)
    return Verdicts(judged & slow & ~at_full_load & ~fleet.throttled_by(ANY_SLOWDOWN), judged)


def _slow_clock_rule(fleet: Snapshot, place: Place) -> Rule:
    if fleet.throttled_by(ThrottleReason.SETTING)[place]:
        return SLOW_CLOCK.advising(Remedy.TELL_SITE, "Do not drain: its clocks were set by hand.")
    return SLOW_CLOCK


def _describe_slow_clock(fleet: Snapshot, place: Place) -> list[str]:
    return [fleet.clock(place), fleet.power(place)]


RULES = RuleSet(
    trends=(
        Trend(POWER_BRAKE, 3, _power_brake, _describe_slowdown, _brake_rule),
        Trend(SLOW_CLOCK, 30, _slow_clock, _describe_slow_clock, _slow_clock_rule),
    )
)
