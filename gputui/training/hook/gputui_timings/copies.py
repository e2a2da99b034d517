"""Copies from the host to a device, by `Tensor.to` and `Tensor.cuda`."""

from __future__ import annotations

import contextlib
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .ledger import Ledger
from .rank import RANK, guarded
from .wrapping import Function


def patch() -> None:
    for name in ("to", "cuda"):
        if name not in vars(torch.Tensor):  # it inherits them, unless another tool has been here
            setattr(torch.Tensor, name, _TimedMethod(getattr(torch.Tensor, name)))


def unpatched(original: Function) -> Function:
    """For the compiler, which looks into the class itself, and cannot follow what it finds."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        ours = [name for name, each in vars(torch.Tensor).items() if type(each) is _TimedMethod]
        for name in ours:
            with contextlib.suppress(AttributeError):  # another thread compiles too
                delattr(torch.Tensor, name)
        try:
            return original(*args, **kwargs)
        finally:
            if ours:
                patch()

    return wrapper


class _TimedMethod:
    """Stands in the class for a method, and yields the real one to all but a plain host tensor.

    Tensor subclasses and lazy modules know `Tensor.to` by identity: a wrapper would break them.
    """

    def __init__(self, original: Any) -> None:
        self._original = original

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        method = self._original.__get__(tensor, owner)
        plain = type(tensor) is torch.Tensor and not is_dynamo_compiling()
        if plain and RANK.has_stepped and not RANK.is_off and tensor.is_cpu:
            return MethodType(_copy, method)
        return method


def _copy(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    target = args[0] if args and "device" not in kwargs else None
    stays = type(target) is torch.dtype or (type(target) is str and target == "cpu")
    if stays or is_dynamo_compiling():
        return method(*args, **kwargs)
    began, left_host = RANK.begin("pcie"), False
    try:
        result = method(*args, **kwargs)
        left_host = type(result) is torch.Tensor and not result.is_cpu
        return result
    finally:
        if began:
            RANK.end(Ledger.end if left_host else Ledger.cancel)
        if left_host:
            _note_copy(method.__self__)


@guarded
def _note_copy(source: Any) -> None:
    if source.layout is torch.strided and not source.is_nested and RANK.is_training_thread():
        RANK.copied(source.nbytes, source.is_pinned())
