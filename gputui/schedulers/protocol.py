"""What gputui asks of a scheduler."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from gputui.errors import GputuiError
from gputui.model import Job, SchedulerNode


class SchedulerError(GputuiError):
    def __init__(self, cause: str, mend: str, *, may_have_landed: bool = False) -> None:
        super().__init__(f"{cause}. {mend}")
        self.cause = cause
        self.mend = mend
        #: A write that timed out can still take effect.
        self.may_have_landed = may_have_landed


class NotConfiguredError(SchedulerError):
    pass


class Scheduler(Protocol):
    """Any call may raise SchedulerError. Only a read-back tells what a write did."""

    name: str

    async def nodes(self) -> dict[str, SchedulerNode]: ...

    async def jobs(self) -> list[Job]: ...

    async def drain(self, nodes: Sequence[str], reason: str) -> None: ...

    async def undrain(self, nodes: Sequence[str]) -> None: ...

    async def check_rights(self) -> None:
        """Raises if this user could not drain. It changes nothing."""

    def requeue_command(self, jobs: Sequence[Job]) -> str:
        """For the operator to read. gputui never runs it."""


def gpu_nodes(nodes: Mapping[str, SchedulerNode]) -> list[str]:
    """Those that have GPUs, or all where the scheduler tracks none."""
    return [name for name, node in nodes.items() if node.gpus] or list(nodes)
