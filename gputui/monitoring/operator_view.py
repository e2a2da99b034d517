"""Puts what operators have done on a monitor's nodes: pauses, repairs and acknowledgements."""

from collections.abc import Mapping

from gputui.core.model import Ack
from gputui.diagnosis.node import Node
from gputui.store.records import FaultKey, OperatorState


class OperatorView:
    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._nodes = nodes
        self.state = OperatorState({}, {}, 0, {})
        #: The active acknowledgements. A notice's node is empty.
        self.acks: dict[FaultKey, Ack] = {}

    def take(self, state: OperatorState, now: float) -> None:
        self.state = state
        self.update_acks(now)
        self._put_state_on_nodes()

    def update_nodes(self) -> None:
        """After the fleet has changed."""
        self._put_acks_on_nodes()
        self._put_state_on_nodes()

    def update_acks(self, now: float) -> None:
        """Acknowledgements expire by our own clock, even while the database cannot be read."""
        acks = {key: ack for key, ack in self.state.acks.items() if now < ack.until}
        if acks != self.acks:
            self.acks = acks
            self._put_acks_on_nodes()

    def _put_state_on_nodes(self) -> None:
        state = self.state
        for name, node in self._nodes.items():
            pause, returned_at = state.pauses.get(name), state.returned_at.get(name, 0.0)
            before = node.pause, node.repair, node.returned_at
            node.pause, node.repair = pause, state.repairs.get(name)
            node.needs_review |= (node.pause, node.repair, returned_at) != before
            if (reset_at := state.reset_at.get(name)) and reset_at != node.reset_at:
                node.reset_at, node.needs_review = reset_at, True
            node.recovery = state.recoveries.get(name)
            if returned_at != node.returned_at:
                node.return_to_service(returned_at)

    def _put_acks_on_nodes(self) -> None:
        for node in self._nodes.values():
            node.acks.clear()
        for (name, part, rule), ack in self.acks.items():
            if name in self._nodes:
                self._nodes[name].acks[part, rule] = ack
