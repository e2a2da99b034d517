"""Tells a pipeline stage that has more work from a rank that is slow."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from gputui.diagnosis.jobs.ranks import RANK_NUMBER, RankReport
from gputui.diagnosis.jobs.step_breakdown import NOTABLE_SHARE, StepBreakdown

# If this many late ranks are exactly one node's, the node is as likely a cause as a stage.
_WHOLE_NODE_RANKS = 4
_MOST_STAGES = 16


class HeavyStage(NamedTuple):
    reports: list[RankReport]
    #: A step's work for its middle rank.
    compute_s: float
    #: The hook saw the stages. Otherwise they are inferred from which ranks are late.
    is_reported: bool


def stage_count(reports: Sequence[RankReport]) -> int:
    """0 unless every rank reports its stage."""
    stages = {report.told.stage for report in reports}
    return 0 if None in stages else len(stages)


def heavy_stage(breakdown: StepBreakdown, reports: Sequence[RankReport]) -> HeavyStage | None:
    """The latest rank's stage, if that rank is no later than the others that do its work."""
    if not breakdown.late or (latest := breakdown.late[0]).cause != "compute":
        return None
    timed = sorted([r for r in reports if r.pace], key=RANK_NUMBER)
    if stages := stage_count(timed):
        stage = [r for r in timed if r.told.stage == latest.reading.told.stage] * (stages > 1)
    else:
        least_s = breakdown.typical.compute_s + latest.by_s / 2
        is_heavy = [report.pace.compute_s >= least_s for report in timed if report.pace]
        stage = [report for report, heavy in zip(timed, is_heavy, strict=True) if heavy]
        if not _fills_blocks(is_heavy) or _is_one_node(stage, timed):
            return None
    if not stage:
        return None
    middle_s = statistics.median_low(r.pace.compute_s for r in stage if r.pace)
    if latest.pace.compute_s - middle_s >= NOTABLE_SHARE * breakdown.step_s:
        return None
    return HeavyStage(stage, middle_s, bool(stages))


def _fills_blocks(is_heavy: Sequence[bool]) -> bool:
    """Frameworks give each stage an equal run of ranks. Chance seldom makes two neighbours late."""
    ranks = len(is_heavy)
    edges = [place for place in range(1, ranks) if is_heavy[place] != is_heavy[place - 1]]
    return bool(edges) and math.gcd(ranks, *edges) >= max(2, ranks // _MOST_STAGES)


def _is_one_node(stage: Sequence[RankReport], everyone: Sequence[RankReport]) -> bool:
    if len(nodes := {report.rank.node for report in stage}) != 1:
        return False
    return sum(report.rank.node in nodes for report in everyone) == len(stage) >= _WHOLE_NODE_RANKS
