"""Tables of a run's figures, each beside the threshold that was stored with it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gputui.burnin.reports import run_summary
from gputui.burnin.reports.distributions import Distribution
from gputui.burnin.reports.run_summary import NOT_KNOWN, SIGNS, Table
from gputui.core import hostlist
from gputui.core.check_results import CheckVerdict, RunRecord, Threshold
from gputui.core.text import UNKNOWN, figure

_MET, _MISSED = SIGNS[CheckVerdict.PASS], SIGNS[CheckVerdict.FAIL]
_RELATIONS = {"at least": "≥", "at most": "≤", "exactly": "=", "contains": "contains"}
_SOURCES = {
    "datasheet": "Datasheet",
    "peers": "Peers",
    "link": "Own links",
    "suite": "Suite",
    "config": "Config",
    "default": "Default setting",
    "check": "Fixed in the check",
}
_NAMES = {
    "bandwidth_gbs": "Memory bandwidth",
    "copy_gbs": "Memory copy",
    "damaged_blocks": "Damaged blocks",
    "decode_error_share": "Decode error",
    "decode_gbs": "Decode bandwidth",
    "decode_tokens_per_s": "Decode",
    "deviation_share": "Loss deviation",
    "driver": "Driver",
    "from_gpu_gbs": "Copy from GPU",
    "full_set_busbw_gbs": "All-reduce, all nodes",
    "gloo_pair_busbw_gbs": "All-reduce, CPU pairs",
    "gpus": "GPUs",
    "ib_ports": "Active ports",
    "ib_rate_gbps": "Port rate",
    "model": "GPU model",
    "next_weights_difference": "Weights' difference",
    "nonfinite_products": "NaN products",
    "nvlink_busbw_gbs": "All-reduce, NVLink",
    "nvlink_pair_busbw_gbs": "All-reduce, NVLink pairs",
    "nvlinks": "NVLinks up",
    "pair_busbw_gbs": "All-reduce, pairs",
    "pcie_busbw_gbs": "All-reduce, PCIe",
    "pcie_width": "PCIe lanes",
    "peak_tflops": "Peak compute",
    "prefill_tflops": "Prefill compute",
    "prefill_tokens_per_s": "Prefill",
    "read_gbs": "Read",
    "samples_per_core_s": "Samples/s a core",
    "slowest_pair_gbs": "Slowest pair",
    "slowest_rail_gbs": "Slowest rail",
    "start_s": "Start time",
    "tested_gb": "Memory tested",
    "tests_failed": "Failed tests",
    "tflops": "Sustained compute",
    "throttled_share": "Time throttled",
    "to_gpu_gbs": "Copy to GPU",
    "together_deviation_share": "Loss deviation, all nodes",
    "vbios": "VBIOS",
    "write_gbs": "Write",
    "wrong_copies": "Damaged copies",
    "wrong_products": "Wrong products",
    "wrong_words": "Wrong words",
    "xgmi_busbw_gbs": "All-reduce, XGMI",
    "xgmi_links": "XGMI links up",
}
_UNITS = {
    "tflops": "TFLOP/s",
    "_gbs": "GB/s",
    "_gbps": "Gb/s",
    "_gb": "GB",
    "tokens_per_s": "tokens/s",
    "start_s": "s",
    "_share": "share",
}
_OUTLIERS_NAMED = 3
# As many as fit across a page.
_NODE_COLUMNS = 7


class Judged(NamedTuple):
    step: str
    node: str
    #: What the node's check ran on.
    device: str | None
    threshold: Threshold

    @property
    def badness(self) -> tuple[bool, float]:
        return not self.threshold.met, -self.threshold.margin


def judged_figures(record: RunRecord) -> list[Judged]:
    return [
        Judged(result.step, result.node, result.device, threshold)
        for result in record.results
        for threshold in result.thresholds or ()
    ]


def missed(record: RunRecord, judged: Sequence[Judged]) -> Table:
    rows: list[tuple[str, ...]] = []
    failing = (each for each in judged if not each.threshold.met)
    for each in sorted(failing, key=lambda each: hostlist.natural_key(each.node)):
        threshold = each.threshold
        serial = run_summary.identity(record, each.node, threshold.gpu).serial or NOT_KNOWN
        part = _where(record, each), UNKNOWN if threshold.gpu is None else serial
        rows.append((*part, each.step, _name(threshold.metric), *_beside(threshold)))
    heading = ("Where", "Serial", "Step", "Figure", "Measured", "Threshold", "Source")
    note = "A slow link may show at both of its ends. “Failed parts” says which part is blamed."
    is_link = any(not each.threshold.met and each.threshold.device for each in judged)
    return Table("Figures that missed their threshold", heading, rows, note * is_link)


def thresholds(record: RunRecord, judged: Sequence[Judged]) -> Table:
    """A row for each figure and source of a limit, with the reading that did worst."""
    by_figure: defaultdict[tuple[str, str], defaultdict[object, list[Judged]]]
    by_figure = defaultdict(lambda: defaultdict(list))
    for each in judged:
        kind = each.threshold.source, each.device
        by_figure[each.step, each.threshold.metric][kind].append(each)
    rows: list[tuple[str, ...]] = []
    for (step, metric), kinds in by_figure.items():
        for alike in kinds.values():
            worst = max(alike, key=lambda each: each.badness)
            value, limit, source = _beside(worst.threshold)
            if len({each.threshold.limit for each in alike}) > 1:
                limit += " (varies)"
            count = sum(each.threshold.readings for each in alike)
            met = sum(each.threshold.readings for each in alike if each.threshold.met)
            tally = f"{_MET if met == count else _MISSED} {met:,} of {count:,}"
            all_equal = met == count and len({each.threshold.value for each in alike}) == 1
            where = "" if all_equal and len(alike) > 1 else _where(record, worst)
            rows.append((step, _name(metric), value, limit, source, tally, where))
    note = (
        "Each threshold is the one that was applied during the run. Peers are the run's nodes with "
        "the same device. Where a threshold varies by node or link, that of the worst reading is "
        "shown. The checks also fail on wrong data, driver errors and error counters, which have "
        "no figure."
    )
    heading = ("Step", "Figure", "Worst", "Threshold", "Source", "Met", "Worst on")
    return Table("Figures and thresholds", heading, rows, note)


def node_figures(record: RunRecord, judged: Sequence[Judged]) -> Iterator[Table]:
    """Each node's rates: its worst reading, against the strictest threshold on that reading."""
    columns: defaultdict[tuple[str, str], dict[str, Judged]] = defaultdict(dict)
    for each in judged:
        if each.threshold.relation == "at least" and _is_rate(each.threshold.metric):
            column = columns[each.step, each.threshold.metric]
            if each.node not in column or each.badness > column[each.node].badness:
                column[each.node] = each
    keys = list(columns)
    count = -(-len(keys) // _NODE_COLUMNS)
    for number in range(count):
        shown = keys[len(keys) * number // count : len(keys) * (number + 1) // count]
        rows = [
            (node, *(_cell(columns[key].get(node)) for key in shown)) for node in record.run.nodes
        ]
        yield Table(
            "Each node's rates" + f" ({number + 1} of {count})" * (count > 1),
            ("Node", *(f"{step}: {_name(metric)}" for step, metric in shown)),
            rows,
            f"The node's worst reading, and its strictest threshold. {UNKNOWN} was not judged.",
        )


def metrics(record: RunRecord, spreads: Sequence[Distribution], judged: Sequence[Judged]) -> Table:
    """Every metric, whether or not anything judged it."""
    worst: dict[tuple[str, str, str | None], Judged] = {}
    for each in judged:
        key = each.step, each.threshold.metric, each.device
        if key not in worst or each.badness > worst[key].badness:
            worst[key] = each
    unrecorded = {result.step for result in record.results if result.thresholds is None}
    devices = defaultdict(set)
    for spread in spreads:
        devices[spread.step].add(spread.device)
    rows: list[tuple[str, ...]] = []
    for spread in spreads:
        named = [reading.label for reading in spread.outliers[:_OUTLIERS_NAMED]]
        more = len(spread.outliers) - len(named)
        outliers = "; ".join(named + [f"{more:,} more"] * (more > 0))
        limit = "not recorded" if spread.step in unrecorded else UNKNOWN
        if found := worst.get((spread.step, spread.metric, spread.device)):
            limit = _beside(found.threshold)[1]
        step = spread.step + f" on {spread.device}" * (len(devices[spread.step]) > 1)
        figures = map(figure, (spread.low, spread.median, spread.high))
        rows.append((step, spread.metric, *figures, limit, outliers))
    heading = ("Step", "Metric", "Min", "Median", "Max", "Threshold", "Outliers")
    note = (
        f"{UNKNOWN} has no threshold of its own. An outlier is far from its peers' readings, "
        "which alone fails nothing."
    )
    return Table("Metrics", heading, rows, note)


def _is_rate(metric: str) -> bool:
    return metric.endswith(("tflops", "_gbs", "_s"))


def _name(metric: str) -> str:
    """A site's own metric keeps its name, which ends in its unit."""
    if metric not in _NAMES:
        return metric
    unit = next((unit for suffix, unit in _UNITS.items() if metric.endswith(suffix)), None)
    return f"{_NAMES[metric]} ({unit})" if unit else _NAMES[metric]


def _beside(threshold: Threshold) -> tuple[str, str, str]:
    """The value, the limit and the source. A value gets the digits that tell it from its limit."""
    value, limit = threshold.value, threshold.limit
    shown = [
        "NaN" if each is None else each if isinstance(each, str) else figure(each)
        for each in (value, limit)
    ]
    if shown[0] == shown[1] and value != limit and not isinstance(value, str | None):
        shown = [f"{each:,.7g}" for each in (value, limit)]
    source = _SOURCES[threshold.source] + f": {threshold.basis}" * bool(threshold.basis)
    return shown[0], f"{_RELATIONS[threshold.relation]} {shown[1]}", source


def _cell(each: Judged | None) -> str:
    if each is None:
        return UNKNOWN
    value, limit, _ = _beside(each.threshold)
    return f"{value} {limit}" if each.threshold.met else f"{_MISSED} {value} <{limit[1:]}"


def _where(record: RunRecord, each: Judged) -> str:
    gpu, device = each.threshold.gpu, each.threshold.device
    part = f"to {device}" if device in record.run.nodes else device
    return " ".join(filter(None, (each.node, None if gpu is None else f"GPU {gpu}", part)))
