"""Where torch is patched to see steps, the loader, copies and graph captures."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch.compiler import is_compiling

from . import checkpoints, collectives
from .ledger import Ledger
from .rank import RANK, guarded
from .wrapping import Function, timed, wrap


class _Stepping(threading.local):
    has_begun = False
    is_false = False


_stepping = _Stepping()


def patch_torch(module: Any) -> None:
    from torch.optim import optimizer
    from torch.utils.data import dataloader

    RANK.has_torch = True
    # Kept from torch.compile, so that a compiled optimizer's steps count too.
    optimizer.register_optimizer_step_pre_hook(module._disable_dynamo(_before_step))
    optimizer.register_optimizer_step_post_hook(module._disable_dynamo(_after_step))

    wrap(dataloader.DataLoader, "__iter__", _loading)
    wrap(dataloader._BaseDataLoaderIter, "__next__", timed, "dataloader")

    # A lazy module's parameters allow only the methods in this list, which was made before us.
    allowed_when_lazy = module.nn.parameter.UninitializedTensorMixin._allowed_methods
    for name in ("to", "cuda"):
        wrap(module.Tensor, name, _copying)
        allowed_when_lazy.append(getattr(module.Tensor, name))

    wrap(module.cuda.CUDAGraph, "capture_begin", _beginning_capture)
    wrap(module.cuda.CUDAGraph, "capture_end", _ending_capture)
    wrap(module, "save", checkpoints.saving_single)
    if module.distributed.is_available():
        collectives.patch(module)


def patch_state_dict(module: Any) -> None:
    wrap(module, "_init_optim_state", _stepping_falsely)


def patch_saver(module: Any) -> None:
    wrap(module, "save", checkpoints.saving_sharded, "sharded")
    wrap(module, "async_save", checkpoints.saving_sharded, "async")


def patch_fsdp(module: Any) -> None:
    # On CUDA its all-gathers run on a stream of their own, and this is where training waits.
    wrap(getattr(module, "FSDPParamGroup", None), "wait_for_unshard", timed, "collective")


def _before_step(optimizer: object, args: object, kwargs: object) -> None:
    _stepping.has_begun = not _stepping.is_false


def _after_step(optimizer: object, args: object, kwargs: object) -> None:
    if _stepping.has_begun:  # of an optimizer that wraps another, only the inner one counts
        _stepping.has_begun = False
        RANK.optimizer_step(optimizer)


def _stepping_falsely(original: Function) -> Function:
    """get_state_dict steps a fresh optimizer, only to make it allocate its state."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _stepping.is_false = True
        try:
            return original(*args, **kwargs)
        finally:
            _stepping.is_false = False

    return wrapper


def _loading(original: Function) -> Function:
    start = timed(original, "dataloader")

    def wrapper(self: Any) -> Any:
        if not is_compiling():
            _note_workers(self)
        return start(self)

    return wrapper


@guarded
def _note_workers(loader: Any) -> None:
    # The most of any loader, lest a validation loader's few stand for the training loader's.
    RANK.facts["workers"] = max(int(loader.num_workers), RANK.facts.get("workers", 0))


def _copying(original: Function) -> Function:
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not _may_leave_host(self):
            return original(self, *args, **kwargs)
        began, result = RANK.begin("pcie"), None
        try:
            result = original(self, *args, **kwargs)
            return result
        finally:
            _note_copy(self, result, began)

    return wrapper


@guarded
def _may_leave_host(tensor: Any) -> bool:
    # Looking at a subclass would run its code, and it hands its copy to a plain tensor anyway.
    return (
        RANK.has_stepped
        and type(tensor) is torch.Tensor
        and tensor.is_cpu
        and RANK.is_training_thread()
    )


@guarded
def _note_copy(source: Any, result: Any, began: bool) -> None:
    left_host = result is not source and type(result) is torch.Tensor and not result.is_cpu
    if began:
        RANK.end(Ledger.end if left_host else Ledger.cancel)
    if left_host and source.layout is torch.strided and not source.is_nested:
        RANK.copied(source.numel() * source.element_size(), source.is_pinned())


def _beginning_capture(original: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        RANK.captures.set(True)
        try:
            return original(*args, **kwargs)
        except BaseException:
            RANK.captures.set(False)
            raise

    return wrapper


def _ending_capture(original: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            RANK.captures.set(False)

    return wrapper
