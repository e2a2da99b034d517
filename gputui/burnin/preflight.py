"""Probes each node at the start of a run, and decides which checks cannot run there."""

import re
import shlex
from collections.abc import Iterable

import msgspec

from gputui.burnin.check import Check, Command, Probe, Settings
from gputui.burnin.devices import gpus_of, model_of
from gputui.burnin.judging import NoVerdictError, failure_message
from gputui.core.check_results import CheckVerdict, Execution, Hardware
from gputui.core.text import counted

_PROGRAMS = ("dcgmi", "all_reduce_perf", "mpirun")
_DEADLINE_S = 300


def probe_command(torch_probe: Command | None) -> Command:
    """The shell looks for the programs, since the checks' Python may be missing."""
    script = [f"command -v {name} >/dev/null && echo 'has {name}'" for name in _PROGRAMS]
    if torch_probe is not None:
        python, *arguments = torch_probe.argv
        script.append(
            f"{python if python.startswith('~') else shlex.quote(python)} {shlex.join(arguments)}"
        )
    return Command(["sh", "-c", "; ".join([*script, "true"])], _DEADLINE_S, with_hardware=True)


def read_probe(execution: Execution) -> Probe | NoVerdictError:
    if not execution.ok:
        cause = execution.detail or f"[checks] prefix does not work: {failure_message(execution)}"
        return NoVerdictError(CheckVerdict.ERROR, cause)
    message = execution.output.strip().rpartition("\n")[2][:200]
    found = {"torch_error": message} | (execution.records[0] if execution.records else {})
    try:
        probe = msgspec.convert(found, Probe)
    except msgspec.ValidationError as error:
        return NoVerdictError(CheckVerdict.ERROR, f"its output is garbled: {error}")
    probe = msgspec.structs.replace(
        probe,
        hardware=execution.hardware or Hardware("failed"),
        programs=frozenset(re.findall(r"^has (\w+)$", execution.output, re.MULTILINE)),
    )
    return _with_gpus_matched(probe)


def _with_gpus_matched(probe: Probe) -> Probe:
    gpus, matches_agent = probe.hardware.gpus, probe.vendor.torch_matches_agent
    if not gpus or len(probe.device_ids) != len(probe.cuda_devices):
        return probe
    found = gpus_of(probe.device_ids, gpus)
    if matches_agent:
        return probe if None in found else msgspec.structs.replace(probe, device_gpus=found)
    models = tuple(
        name if gpu is None else model_of(gpus[gpu]) or name
        for name, gpu in zip(probe.cuda_devices, found, strict=True)
    )
    return msgspec.structs.replace(probe, device_gpus=found, cuda_devices=models)


def why_skipped(check: Check[Settings], probe: Probe) -> str | None:
    """Why the check does not apply to this node's GPUs, if it does not."""
    reason = probe.vendor.skipped_checks.get(check.name)
    return reason and f"it does not apply to {probe.vendor.title} GPUs: {reason}"


def nothing_applies(checks: Iterable[Check[Settings]], probe: Probe) -> bool:
    """Such a node cannot pass, as nothing would have been tested."""
    return all(why_skipped(check, probe) for check in checks)


def why_gpus_unusable(probe: Probe) -> str | None:
    """Why a torch that imports cannot test each of the node's GPUs, if it cannot."""
    vendor, shown = probe.vendor, len(probe.hardware.gpus)
    if None in probe.device_gpus:
        device = probe.device_gpus.index(None)
        if pci := probe.device_ids[device].pci:
            fix = f"hide it with {' or '.join(vendor.hide_gpus_env)} in [checks] env"
            return f"torch has a device at {pci} that is none of the node's GPUs: {fix}"
        return f"torch {probe.torch} does not say which GPU each device is: use a newer torch"
    if probe.usable_gpus >= shown:
        return None
    cause = (
        f"{vendor.interface} shows {counted(shown, 'GPU')}, "
        f"and torch {probe.torch} can use {probe.usable_gpus}"
    )
    if is_built_for_its_gpus(probe):
        return cause
    return f"{cause}: use a build for {vendor.torch_runtime}"


def is_built_for_its_gpus(probe: Probe) -> bool:
    return probe.torch_has_cuda and probe.torch_runtime in (None, probe.vendor.torch_runtime)


def obstacle(check: Check[Settings], probe: Probe, expected_gpus: int) -> NoVerdictError | None:
    """Why the check cannot run on this node, if it cannot.

    `expected_gpus` is the config's count of GPUs per node, or 0.
    """
    if check.needs_torch and probe.torch is None:
        fix = "Set check_python under [fleet], or prefix under [checks]"
        return NoVerdictError(CheckVerdict.INCOMPLETE, f"no torch ({probe.torch_error}). {fix}")
    if not (check.needs_torch and check.needs_gpus):
        return None
    if cause := why_gpus_unusable(probe):
        return NoVerdictError(CheckVerdict.INCOMPLETE, cause)
    hardware = probe.hardware
    # Even if torch can use them, the guards could not watch them.
    is_unread = hardware.gpus_on_bus and not hardware.gpus
    is_missing = hardware.driver not in ("ok", "no-library") or expected_gpus
    if is_unread or (is_missing and not probe.cuda_devices):
        cause = f"its GPUs cannot be tested: the driver's state is {probe.hardware.driver}"
        return NoVerdictError(CheckVerdict.INCOMPLETE, cause)
    return None
