"""A GPU that is set up unlike its peers."""

from collections.abc import Iterator

from gputui.core.model import Component, Finding, Remedy, Severity
from gputui.diagnosis.node import Node
from gputui.diagnosis.peer_builds import Build, usual
from gputui.diagnosis.rule import Rule, Threshold
from gputui.diagnosis.rule_set import RuleSet

#: ECC is off. Only info if it is off on the node's peers too.
ECC_OFF = Rule(
    "ecc-off",
    Severity.WARNING,
    Component.SOFTWARE,
    "Memory errors go undetected. Turn ECC on, and reset the GPU when idle.",
    remedy=Remedy.TELL_SITE,
)
#: A GPU's power limit is below that of its peers or of its node's other GPUs. With no peers, a
#: limit that is only below the GPU's default is info.
POWER_LIMIT = Rule(
    "power-limit",
    Severity.WARNING,
    Component.SOFTWARE,
    "It will slow a job down. Ask who set it, and have it set back.",
    remedy=Remedy.TELL_SITE,
    threshold=Threshold(5, "% below its peers' limit"),
)


def _settings(node: Node, peer_build: Build, now: float) -> Iterator[Finding]:
    """A setting that the whole fleet shares is the site's choice, so it is only info."""
    gpus = node.answering_gpus
    if off := [index for index, gpu, _ in gpus if gpu.ecc_enabled is False]:
        on_all = len(off) == len(gpus) > 1
        for index in [None] if on_all else off:
            subject = f"all {len(off)} GPUs" if on_all else f"GPU {index}"
            found = ECC_OFF.finding(f"ECC is off on {subject}", now, gpu=index)
            yield found.but(severity=Severity.INFO) if peer_build.ecc_enabled is False else found
    min_ratio = 1 - node.rule_settings.threshold(POWER_LIMIT) / 100
    limits_w = {w for _, gpu, _ in gpus for w in (gpu.power_limit_w, gpu.default_power_limit_w)}
    if len((limits_w | {peer_build.power_limit_w}) - {None}) <= 1:
        return
    for index, gpu, _ in gpus:
        if not gpu.power_limit_w:
            continue
        siblings = (other.power_limit_w for _, other, _ in gpus if other.model == gpu.model)
        others_w = (gpu.model == node.model and peer_build.power_limit_w) or usual(siblings)
        limit = f"GPU {index} is limited to {gpu.power_limit_w:,} W"
        default_w = gpu.default_power_limit_w
        evidence = [f"its default is {default_w:,} W"] if default_w else []
        if others_w and gpu.power_limit_w < min_ratio * others_w:
            yield POWER_LIMIT.finding(f"{limit}, peers {others_w:,}", now, *evidence, gpu=index)
        elif (
            default_w and gpu.power_limit_w < min_ratio * default_w and not peer_build.power_limit_w
        ):
            yield POWER_LIMIT.finding(f"{limit} of {default_w:,}", now, gpu=index).but(
                severity=Severity.INFO
            )


RULES = RuleSet(_settings, order=60)
