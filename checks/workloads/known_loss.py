"""Trains the tiny transformer on each device alone or, under torchrun, on all ranks together."""

from __future__ import annotations

from torch.nn.parallel import DistributedDataParallel

from . import common, transformer


def alone(seed: int, steps: int) -> None:
    common.report(reference=True, losses=transformer.reference_curve(seed, steps))
    for device in common.devices():
        model = transformer.Transformer(seed).to(device)
        common.report(gpu=device.index, losses=transformer.curve(model, seed, steps))


def together(seed: int, steps: int) -> None:
    with common.process_group() as device:
        model = DistributedDataParallel(transformer.Transformer(seed).to(device))
        common.report(gpu=device.index, losses=transformer.curve(model, seed, steps))


if __name__ == "__main__":
    given = common.settings()
    transformer.be_reproducible()
    (together if given["together"] else alone)(given["seed"], given["steps"])
