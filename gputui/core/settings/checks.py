"""`[checks]` and `[rules]`."""

import re
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    Field,
    model_validator,
)

from gputui.core.model import Component, Remedy, Severity
from gputui.core.settings.values import LocalPath, Section, Text


def _address_template(value: str) -> str:
    if "{node}" not in value or not re.fullmatch(r"\w[\w.-]*", value.replace("{node}", "n"), re.A):
        raise ValueError('write a host name with {node} in it, like "{node}-ib.example.org"')
    return value


class ScriptCheck(Section):
    """A site's own check."""

    script: str = Field(min_length=1, description="Runs under `sh` on each node")
    summary: Text = Field(
        default="A script of this site's", description="What it proves, in a line"
    )
    timeout_s: float = Field(default=300, gt=0, le=86_400, description="The time allowed")
    component: Annotated[Component, Field(strict=False)] = Field(
        default=Component.SOFTWARE, description="What a failure blames"
    )
    loads: bool = Field(
        default=False,
        description="If true, it refuses a busy node, and is stopped if a GPU overheats",
    )


class CheckSettings(Section):
    """Where checks run on a node: `prefix`, then `env`, then `check_python` of `[fleet]`."""

    prefix: list[Text] = Field(
        default=[],
        description='Put before each command, such as `["apptainer", "exec", "--nv", '
        '"/images/train.sif"]`. It must keep the working folder, and let the container see '
        "`work_dir`.",
    )
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str] = Field(
        default={},
        description='Such as `{ NCCL_IB_HCA = "mlx5" }`. It is stored with each run, so put no '
        "secret here.",
    )
    shared_dir: Text | None = Field(
        default=None,
        description="A folder that all nodes see, for `storage`, `reshard` and `coldstart`",
    )
    work_dir: Text = Field(
        default="/var/tmp",
        description="Where steps run on a node. A run removes its files when it ends.",
    )
    rendezvous_address: Annotated[str, AfterValidator(_address_template)] | None = Field(
        default=None,
        description="The name at which other nodes reach a node in a check, such as "
        "`{node}-ib.example.org`. Left out: the node's own address.",
    )
    suites_dir: LocalPath | None = Field(
        default=None, description="The folder of your own suites, on the bastion"
    )
    scripts: dict[Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]*$")], ScriptCheck] = Field(
        default={}, description="Your own checks, by name"
    )


class RuleConfig(Section):
    """A change to one of gputui's rules or, with `metric`, a rule of the site's own."""

    enabled: bool = Field(default=True, description="False switches the rule off")
    threshold: float | None = Field(
        default=None, gt=0, le=1e12, description="Replaces the rule's threshold, if it has one"
    )
    for_s: float | None = Field(
        default=None, ge=1, le=86_400, description="How long a condition must last"
    )
    severity: Annotated[Severity, Field(strict=False)] | None = Field(
        default=None, description="critical, warning or info. A new rule is a warning."
    )
    remedy: Annotated[Remedy, Field(strict=False)] | None = Field(
        default=None, description="What its findings call for. A new rule's is watch."
    )
    advice: Text | None = Field(default=None, description="What the operator is told to do")
    metric: Text | None = Field(
        default=None, description="Makes a new rule: a GPU's or a host's key in `status --json`"
    )
    above: float | None = Field(default=None, description="A new rule fires above this value")
    below: float | None = Field(default=None, description="A new rule fires below this value")
    component: Annotated[Component, Field(strict=False)] | None = Field(
        default=None, description="The part that a new rule blames"
    )

    @model_validator(mode="after")
    def _new_rule_is_complete(self) -> Self:
        has_limit = self.above is not None or self.below is not None
        if self.metric is None and (has_limit or self.component):
            raise ValueError("above, below and component are for a new rule. Give its metric too")
        if self.metric is not None and (not has_limit or self.threshold is not None):
            raise ValueError("give a new rule `above` or `below`, and no `threshold`")
        if self.above is not None and self.below is not None and self.below > self.above:
            raise ValueError("every value is above `above` or below `below`. Swap the two")
        if self.severity is Severity.INFO and self.remedy and self.remedy.drains:
            raise ValueError(
                f"a finding that is only info cannot ask for {self.remedy}. Change one"
            )
        return self
