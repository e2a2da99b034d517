"""Runs inside training jobs, on the standard library and a torch that is imported late."""

TYPE_CHECKING = False  # importing `typing` for it would slow the start of every timed process
if TYPE_CHECKING:
    from .plan import Plan, PlanError
    from .plan_job import plan_from_device

__all__ = ["Plan", "PlanError", "plan_from_device"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import plan, plan_job

    return getattr(plan_job if name == "plan_from_device" else plan, name)
