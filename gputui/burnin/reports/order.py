"""The order that a report is about, and the block in which its two parties sign."""

from collections.abc import Sequence
from dataclasses import dataclass

from gputui.core import hostlist
from gputui.core.check_results import Run
from gputui.core.config import Tranche

DECISIONS = (
    "The delivery is accepted.",
    "It is accepted, except for the nodes that are rejected or not fully tested.",
    "It is not accepted.",
)
SIGNED_FIELDS = ("Name", "Position", "Date", "Signature")


@dataclass(frozen=True)
class Order:
    """An empty field is printed as a line to fill in."""

    tranche: str = ""
    number: str = ""
    vendor: str = ""
    buyer: str = ""

    @property
    def fields(self) -> list[tuple[str, str]]:
        return [
            ("Order", self.number),
            ("Tranche", self.tranche),
            ("Vendor", self.vendor),
            ("Buyer", self.buyer),
        ]

    @property
    def parties(self) -> list[tuple[str, str]]:
        return [("For the buyer", self.buyer), ("For the vendor", self.vendor)]


NO_ORDER = Order()


def order_of(
    run: Run,
    tranches: Sequence[Tranche],
    *,
    order: str | None = None,
    vendor: str | None = None,
    buyer: str | None = None,
) -> Order:
    """What is not given comes from the tranches of the run's nodes."""
    tranche_of = {node: tranche for tranche in tranches for node in tranche.nodes}

    def configured(key: str) -> str:
        """A value that holds for only some of the nodes names them."""
        nodes_of: dict[str, list[str]] = {}
        for node in run.nodes:
            if value := getattr(tranche_of.get(node), key, None):
                nodes_of.setdefault(value, []).append(node)
        return "; ".join(
            value if len(nodes) == len(run.nodes) else f"{value} ({hostlist.compress(nodes)})"
            for value, nodes in nodes_of.items()
        )

    return Order(
        tranche=configured("name"),
        number=configured("order") if order is None else order.strip(),
        vendor=configured("vendor") if vendor is None else vendor.strip(),
        buyer=configured("buyer") if buyer is None else buyer.strip(),
    )
