"""How a function of torch's is wrapped. A wrapper calls it once, and alters nothing of it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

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
        if is_dynamo_compiling() or not RANK.begin(phase):
            return original(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        finally:
            RANK.end()

    return wrapper


def code_of(owner: object) -> Iterator[CodeType]:
    """The code that a module defines, down to its methods and closures."""
    if isinstance(owner, CodeType):
        yield owner
        members = [each for each in owner.co_consts if isinstance(each, CodeType)]
    elif inspect.isfunction(owner):
        members = [inspect.unwrap(owner).__code__]
    elif isinstance(owner, (ModuleType, type)):
        home = owner.__module__ if isinstance(owner, type) else owner.__name__
        members = [m for m in vars(owner).values() if getattr(m, "__module__", None) == home]
    else:
        return
    for member in members:
        yield from code_of(member)
