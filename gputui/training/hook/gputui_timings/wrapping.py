"""How a function of torch's is wrapped. A wrapper calls it once, and alters nothing of it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch.compiler import is_compiling

from .rank import RANK

Function = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper_for: Callable[..., Function], *settings: Any) -> None:
    """Does nothing where this release of torch has no such function."""
    original = getattr(owner, name, None)
    if original is None:
        return
    wrapper = functools.wraps(original)(wrapper_for(original, *settings))
    if isinstance(owner, ModuleType):  # pickle finds a function by these
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    setattr(owner, name, wrapper)


def timed(original: Function, phase: str) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not RANK.begin(phase):
            return original(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        finally:
            RANK.end()

    return wrapper
