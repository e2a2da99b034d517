"""Plans a job: each rank probes its own device, and all decide from the same measurements."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import plan
from .device import find
from .plan import FORMATS, Device, Fit, Plan, PlanError, Request
from .plan_probe import LossOf, MakeOptimizer, Probe

T = TypeVar("T")


def plan_from_device(
    model: torch.nn.Module,
    loss_of: LossOf,
    *,
    global_batch: int,
    optimizer: MakeOptimizer = torch.optim.AdamW,
    blocks: Iterable[torch.nn.Module] = (),
    sharded: bool = False,
    formats: Iterable[str] = tuple(FORMATS),
    min_micro_batch: int = 1,
    memory_bytes: float | None = None,
    device: torch.device | str | None = None,
    group: dist.ProcessGroup | None = None,
) -> Plan:
    """Chooses micro-batch, accumulation, activation checkpointing and numeric format.

    Call it on every rank, before the model is wrapped, sharded or compiled. All ranks get the same
    plan, or all raise PlanError. The model and the random state are left as they were.

    Args:
        loss_of: Runs the model on this many samples of the largest kind, and returns the loss.
        global_batch: The samples of one optimizer step, over all ranks.
        optimizer: Builds the job's kind of optimizer from a list of weights.
        blocks: The modules that may be checkpointed, and that FSDP will shard one by one.
        sharded: Whether FSDP will spread the model's state over the ranks.
        formats: Those that the script can train in.
        min_micro_batch: For models that cannot train on one sample, as with batch norm.
        memory_bytes: The most that this rank may use, if that is less than what is free.
        device: By default the model's GPU, or the local rank's, or the CPU.
        group: The ranks that share the global batch. By default, all.
    """
    ranks = _Ranks(group)

    def prepare() -> tuple[Probe, Request, Device]:
        probe = Probe(model, loss_of, optimizer, list(blocks), find(model, device))
        allowed = (formats,) if isinstance(formats, str) else tuple(sorted(formats))
        request = Request(
            global_batch, ranks.count, allowed, min_micro_batch, sharded, bool(probe.blocks)
        )
        budget = probe.budget_bytes()
        if memory_bytes is not None:
            budget = min(budget, plan.whole_bytes("memory_bytes", memory_bytes))
        own = probe.device
        return probe, request, Device(own.name, own.capability, budget, own.architecture)

    probe, own_request, own_device = ranks.attempt(prepare)
    request = plan.common_request(ranks.gather(own_request))
    request.micro_batches()  # an inexact batch is refused before anything is measured
    devices = ranks.gather(own_device)
    number_format, _ = plan.choose_format(request, devices)

    def fits(checkpointing: bool) -> list[Fit]:
        budget = own_device.budget_bytes
        own = ranks.attempt(lambda: probe.fit(request, number_format, checkpointing, budget))
        return ranks.gather(own)

    plain = fits(checkpointing=False)
    if plan.needs_checkpointing(request, plain):
        return plan.decide(request, devices, fits(checkpointing=True), checkpointing=True)
    return plan.decide(request, devices, plain, checkpointing=False)


@dataclasses.dataclass(frozen=True)
class _Ranks:
    group: dist.ProcessGroup | None

    @property
    def count(self) -> int:
        joined = dist.is_available() and dist.is_initialized()
        if not joined and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise PlanError("This is one rank of several. Call init_process_group first.")
        return dist.get_world_size(self.group) if joined else 1

    def gather(self, own: T) -> list[T]:
        everyone: list[Any] = [own] * self.count
        if len(everyone) > 1:
            try:
                dist.all_gather_object(everyone, own, self.group)
            except RuntimeError as error:
                raise PlanError(f"A rank died or never came to plan: {error}") from error
        return everyone

    def attempt(self, work: Callable[[], T]) -> T:
        """If `work` fails on any rank, it fails on all, so that none is left waiting."""
        try:
            result = work()
        except Exception as error:
            cause = str(error) if isinstance(error, PlanError) else repr(error)
            raise PlanError(_first_failure(self.gather(cause))) from error
        causes = self.gather("")
        if any(causes):
            raise PlanError(_first_failure(causes))
        return result


def _first_failure(causes: list[str]) -> str:
    failed = [rank for rank, cause in enumerate(causes) if cause]
    others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
    return f"Planning failed on rank {failed[0]}{others}: {causes[failed[0]]}"
