"""What an alert is, and what a message holds."""

from typing import NamedTuple

from msgspec import Struct

from gputui.core.model import Announcement, Finding

#: `stale` and `unreachable` share this one alert, since each turns into the other.
UNREACHABLE = "unreachable"


class AffectedJob(Struct, frozen=True):
    id: str
    name: str
    user: str
    gpus: int


class Alert(Struct, frozen=True):
    finding: Finding
    #: Empty for a notice about the fleet.
    node: str = ""
    rack: str | None = None
    #: The nodes that a notice is about. It cannot recover while none of them gives data.
    witnesses: tuple[str, ...] = ()
    #: The jobs that it concerns, the largest first.
    jobs: tuple[AffectedJob, ...] = ()
    #: Names the group of alerts that this one stands for, if it does.
    storm: str = ""

    @property
    def key(self) -> str:
        return f"storm {self.storm}" if self.storm else "/".join((self.node, *self.finding.key))


class ObservedAlert(NamedTuple):
    alert: Alert
    #: If not, it only keeps an open alert from ending.
    raises: bool


class Act(NamedTuple):
    #: Its id in the database, which gives the order.
    number: int
    announcement: Announcement


class Message(NamedTuple):
    firing: tuple[Alert, ...] = ()
    #: Each with when it ended.
    resolved: tuple[tuple[Alert, float], ...] = ()
    #: Sent before and still firing, for a receiver that needs repeats.
    standing: tuple[Alert, ...] = ()
    #: Alerts that have worsened, at the severity that was last sent.
    superseded: tuple[Alert, ...] = ()
    #: Oldest first. They follow what fires, and come before what is resolved.
    acts: tuple[Act, ...] = ()
    #: Sent before and acknowledged since, for a receiver that takes acknowledgements.
    acknowledged: tuple[Alert, ...] = ()


class DeliveryFailure(NamedTuple):
    """Why a message did not arrive, in a message that never includes the address."""

    cause: str
    #: Another try could not do better.
    final: bool = False
    retry_after_s: float = 0.0
    #: The receiver refused this message, and might take another.
    bad_message: bool = False


# Released names.
Sighting = ObservedAlert
Failure = DeliveryFailure
