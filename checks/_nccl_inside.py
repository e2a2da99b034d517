"""The all-reduce among the GPUs of one node."""

from gputui.burnin.check import Command, Lab, PeerRule, Probe
from gputui.burnin.judging import NoVerdictError, require_ok
from gputui.core.check_results import BlamedPart, CheckResult, CheckVerdict, Execution
from gputui.core.model import Component
from gputui.core.text import figure
from gputui.diagnosis.readers import nccl_tests

from ._allreduce import LARGE_MB, Broken, Measured, NcclSettings, Reading, all_reduce, ranks_on
from ._nccl_paths import ANY_PCIE_GBS, inside_floor, joined_by_nvlink

_OVER_NVLINK = PeerRule("nvlink_busbw_gbs", "GB/s inside the node", Component.NVLINK, 0.15)
_OVER_PCIE = PeerRule("pcie_busbw_gbs", "GB/s inside the node", Component.PCIE, 0.25)
_OVER_XGMI = PeerRule("xgmi_busbw_gbs", "GB/s inside the node", Component.XGMI, 0.15)
_OVER_LINKS = {rule.component: rule for rule in (_OVER_NVLINK, _OVER_XGMI)}
PEER_RULES = (*_OVER_LINKS.values(), _OVER_PCIE)


async def inside(lab: Lab, settings: NcclSettings, node: str, key: str) -> CheckResult:
    probe = lab.probes[node]
    ranks = ranks_on(probe, settings)
    if probe.cuda_devices and "all_reduce_perf" in probe.programs:
        executions = await lab.execute(key, {node: _nccl_tests(ranks, settings)})
        return _judge(node, probe, settings, _read(node, executions[node]), tests_of(probe))
    return _judge(node, probe, settings, await all_reduce(lab, settings, key, [node]), "torch")


def tests_of(probe: Probe) -> str:
    """The project that its `all_reduce_perf` comes from."""
    return f"{probe.vendor.collectives.lower()}-tests"


def _nccl_tests(gpus: int, settings: NcclSettings) -> Command:
    size = settings.size_mb << 20
    # A sweep, as it drops the sizes that do not fit in memory.
    options = {
        "-b": size // 16,
        "-e": size,
        "-f": 2,
        "-g": gpus,
        "-n": settings.iterations,
        "-c": 1,
    }
    words = [str(word) for option in options.items() for word in option]
    return Command(["all_reduce_perf", *words], settings.timeout_s)


def _read(node: str, execution: Execution) -> Reading:
    output = nccl_tests.parse(execution.output)
    if output and (output.wrong or output.out_of_bounds):  # its status is then not 0
        return Measured(output.peak_busbw_gbs or 0.0, (node,))
    try:
        require_ok(execution)
    except NoVerdictError as cause:
        return Broken(cause)
    if output is None:
        return Broken(NoVerdictError(CheckVerdict.ERROR, "all_reduce_perf printed no results"))
    if output.verdict is CheckVerdict.PASS and output.peak_busbw_gbs is not None:
        return Measured(output.peak_busbw_gbs)
    verdict = (
        CheckVerdict.INCOMPLETE if output.verdict is CheckVerdict.INCOMPLETE else CheckVerdict.ERROR
    )
    return Broken(NoVerdictError(verdict, f"all_reduce_perf: {output.summary}"))


def _judge(
    node: str, probe: Probe, settings: NcclSettings, reading: Reading, tool: str
) -> CheckResult:
    if isinstance(reading, Broken):
        return reading.cause.result(node, probe.device)
    is_joined = joined_by_nvlink(probe, ranks_on(probe, settings))
    rule = _OVER_LINKS[probe.vendor.link_component] if is_joined else _OVER_PCIE
    least = inside_floor(probe, settings)
    floor = least.amount if least else None
    rate = f"{figure(reading.busbw_gbs)} GB/s inside the node ({tool})"
    result = CheckResult(
        node=node,
        verdict=CheckVerdict.PASS,
        summary=rate if floor else f"{rate}, with no floor",
        device=probe.device,
        metrics={rule.metric if probe.cuda_devices else "inside_busbw_gbs": reading.busbw_gbs},
        floors={rule.metric: floor} if floor else {},
    )
    if least:
        result = result.judged_by(least.floor(rule.metric, reading.busbw_gbs))
    if reading.wrong_on:
        part = rule.component if probe.cuda_devices else Component.RAM
        return result.failing(
            BlamedPart(part, f"wrong values in an all-reduce inside the node ({tool})")
        )
    if floor and reading.busbw_gbs < floor:
        return result.failing(
            BlamedPart(rule.component, f"{rate}, under the floor of {figure(floor)}")
        )
    if probe.cuda_devices and settings.size_mb >= LARGE_MB and reading.busbw_gbs < ANY_PCIE_GBS:
        doubt = f"{rate} is too slow for any GPUs, though no floor is known for these"
        return result.but(verdict=CheckVerdict.INCOMPLETE, summary=doubt)
    return result


def inside_gbs(result: CheckResult) -> float | None:
    return next((result.metrics[r.metric] for r in PEER_RULES if r.metric in result.metrics), None)
