"""Saves FSDP2 state with torch.distributed.checkpoint, or loads it. Each rank says what it has."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from . import common, dcp_folder, transformer

_STEPS_BEFORE_SAVING = 3
_NEXT_WEIGHTS = "next-weights.pt"


class _Job:
    def __init__(self, seed: int, device: torch.device) -> None:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        self.device = device
        self.model = transformer.Transformer(seed).to(device)
        for module in (*self.model.blocks, self.model):
            fully_shard(module, mesh=mesh)
        self.optimizer = transformer.optimizer_for(self.model)

    def state(self, step: int) -> dict[str, Any]:
        # A fresh optimizer's own state_dict() is empty, and DCP would silently load nothing into
        # it. This one is filled in, provided that there are no gradients.
        self.optimizer.zero_grad()
        model, optimizer = get_state_dict(self.model, self.optimizer)
        # One position for the whole job: a rank's own would not survive a change of world.
        return {"model": model, "optimizer": optimizer, "step": step}

    def evidence(self, seed: int, step: int) -> dict[str, Any]:
        state = self.state(step)
        hashes = {f"{part}_sha256": _sha256(state[part]) for part in ("model", "optimizer")}
        with torch.no_grad():
            loss = self.model(transformer.global_batch(seed, 0).to(self.device)).mean().item()
        return {**hashes, "loss": loss}

    def next_weights(self, seed: int, step: int) -> torch.Tensor:
        transformer.train(self.model, self.optimizer, seed, [step])
        return torch.cat([_whole(weights).flatten() for weights in self.model.parameters()])


def save(folder: Path, seed: int, device: torch.device) -> None:
    if dist.get_rank() == 0:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    dist.barrier(device_ids=[device.index] if device.type == "cuda" else None)
    if not folder.is_dir():
        raise FileNotFoundError(f"shared_dir is not shared: this node does not see {folder}")
    job, step = _Job(seed, device), _STEPS_BEFORE_SAVING
    transformer.train(job.model, job.optimizer, seed, range(step))
    with _plain_errors():
        dcp.save(job.state(step), checkpoint_id=folder)  # type: ignore[attr-defined]
    common.report(**job.evidence(seed, step))
    weights = job.next_weights(seed, step)
    if dist.get_rank() == 0:
        torch.save(weights, folder / _NEXT_WEIGHTS)


def load(folder: Path, seed: int, device: torch.device) -> None:
    damage = dcp_folder.verify(folder).damage
    anywhere = torch.tensor(len(damage), device=device)
    dist.all_reduce(anywhere)
    if anywhere:
        common.report(damage=damage)
        return
    job = _Job(seed + 1, device)  # so that whatever is not loaded differs
    state = job.state(step=0)
    with _plain_errors():
        dcp.load(state, checkpoint_id=folder)  # type: ignore[attr-defined]
    set_state_dict(
        job.model,
        job.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
    )
    evidence = job.evidence(seed, state["step"])
    expected = torch.load(folder / _NEXT_WEIGHTS, weights_only=True)
    difference = (job.next_weights(seed, state["step"]) - expected).abs().max().item()
    common.report(**evidence, next_weights_difference=difference)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """DCP's own message is a list of ranks. The cause, such as a full disk, is inside."""
    try:
        yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise cause from cause.__context__


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def _sha256(value: object) -> str:
    if isinstance(value, dict):
        # Sorted, since each tensor is gathered by a collective that all ranks must enter in turn.
        content = repr([(key, _sha256(value[key])) for key in sorted(value)])
    elif isinstance(value, (list, tuple)):
        content = repr([_sha256(item) for item in value])
    elif isinstance(value, torch.Tensor):
        content = repr((value.dtype, _whole(value).tolist()))  # a float's repr keeps every bit
    else:
        content = repr(value)
    return hashlib.sha256(content.encode()).hexdigest()


if __name__ == "__main__":
    given = common.settings()
    transformer.be_reproducible()
    action = {"save": save, "load": load}[given["action"]]
    with common.process_group() as device:
        action(Path(given["folder"]).resolve(), given["seed"], device)
