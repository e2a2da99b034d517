"""NVIDIA's own diagnostic, `dcgmi diag`."""

from collections.abc import Iterator

from pydantic import Field

from gputui.burnin.check import NONE_ALLOWED, Check, Command, Lab, Obstacle, Probe, Settings, Setup
from gputui.burnin.judging import NoVerdictError, failure_message, require_ok
from gputui.core.check_results import BlamedPart, CheckResult, CheckVerdict, Execution
from gputui.diagnosis.readers import dcgm_diag
from gputui.diagnosis.readers.dcgm_diag import DcgmOutput

# By level, on 8 GPUs.
_USUAL_S = {1: 10.0, 2: 300.0, 3: 1500.0, 4: 6000.0}
_DEADLINE_S = {1: 300.0, 2: 1800.0, 3: 5400.0, 4: 18000.0}
_NO_DCGMI = "dcgmi is not on the checks' PATH: install DCGM, or set PATH in [checks] env"


class DcgmSettings(Settings):
    level: int = Field(
        default=2,
        ge=1,
        le=4,
        description="1 is software only; 2 adds memory and links; 3 stress; 4 memtest and pulses.",
    )
    timeout_s: float | None = Field(
        default=None,
        gt=0,
        le=86_400,
        description="When to give up. Left out: 5, 30, 90 or 300 minutes, by level.",
    )


async def run(lab: Lab, settings: DcgmSettings) -> list[CheckResult]:
    command = Command(
        ["dcgmi", "diag", "-r", str(settings.level), "-j"],
        settings.timeout_s or _DEADLINE_S[settings.level],
    )
    equipped = [node for node in lab.nodes if "dcgmi" in lab.probes[node].programs]
    executions = await lab.execute("diag", dict.fromkeys(equipped, command))
    return [judge(node, lab.probes[node], executions.get(node)) for node in lab.nodes]


def judge(node: str, probe: Probe, execution: Execution | None) -> CheckResult:
    device = next((gpu.model for gpu in probe.hardware.gpus if gpu.model), probe.device)
    try:
        output = _output_of(execution)
    except NoVerdictError as error:
        return error.result(node, device)
    verdict, summary = output.verdict, output.summary
    if verdict is CheckVerdict.FAIL:
        verdict, summary = CheckVerdict.ERROR, f"configuration, not hardware: {summary}"
    elif verdict is CheckVerdict.PASS and 0 < len(output.gpus) < len(probe.hardware.gpus):
        verdict = CheckVerdict.INCOMPLETE
        summary = f"it tested only {len(output.gpus)} of {len(probe.hardware.gpus)} GPUs"
    metrics: dict[str, float] = {
        "tests_passed": len(output.passed),
        "tests_failed": len({failure.test for failure in output.failures}),
        "tests_skipped": len(output.skipped),
    }
    result = CheckResult(
        node=node, verdict=verdict, summary=summary[:300], device=device, metrics=metrics
    ).judged_by(NONE_ALLOWED.ceiling("tests_failed", metrics["tests_failed"]))
    return result.failing(
        *(BlamedPart(f.component, f.summary[:300], f.gpu) for f in output.failures if f.component)
    )


def _output_of(execution: Execution | None) -> DcgmOutput:
    if execution is None:
        raise NoVerdictError(CheckVerdict.INCOMPLETE, _NO_DCGMI)
    if execution.ended != "exited":
        require_ok(execution)
    # A failed test and a failed launch end with the same status, so the output decides.
    output = dcgm_diag.parse(execution.output)
    if output is None or (output.verdict is CheckVerdict.PASS and not execution.ok):
        raise NoVerdictError(
            CheckVerdict.ERROR, f"dcgmi gave no verdict: {failure_message(execution)}"
        )
    return output


def _obstacles(setup: Setup, settings: DcgmSettings) -> Iterator[Obstacle]:
    lacking = [node for node, probe in setup.probes.items() if "dcgmi" not in probe.programs]
    yield Obstacle(lacking, _NO_DCGMI)


CHECK = Check(
    name="dcgm",
    summary="NVIDIA's diagnostic passes, with no test skipped",
    settings=DcgmSettings,
    run=run,
    expected_s=lambda settings, nodes: _USUAL_S[settings.level],
    needs_torch=False,
    needs_gpus=False,
    obstacles=_obstacles,
)
