"""A rule's standing facts: how bad its findings are, what part they blame, and what to do."""

from dataclasses import dataclass

from gputui.model import Component, Finding, Severity


@dataclass(frozen=True, slots=True)
class Rule:
    id: str
    severity: Severity
    component: Component
    action: str
    blind: bool = False

    def finding(
        self,
        summary: str,
        since: float,
        *evidence: str,
        gpu: int | None = None,
        device: str | None = None,
    ) -> Finding:
        return Finding(
            rule=self.id,
            severity=self.severity,
            component=self.component,
            summary=summary,
            action=self.action,
            since=since,
            evidence=evidence,
            gpu=gpu,
            device=device,
            # Derived from the advice, so that the two can never disagree.
            advises_drain=self.action.startswith("Drain"),
            blind=self.blind,
        )
