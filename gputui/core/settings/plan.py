"""`[plan]`, `[[tranches]]` and `[capacity]`."""

import datetime
from typing import Annotated, Literal

from pydantic import (
    Field,
)

from gputui.core.settings.values import Nodes, Section, Text

Week = Annotated[float, Field(ge=0, le=5200)]


class WorkDone(Section):
    """What the training run had done by the end of a day, whether or not it was recorded."""

    gpu_hours: float = Field(ge=0, le=1e12, description="The work that was done")
    by: datetime.date = Field(description="Recorded jobs count from the next day")


class PlanSettings(Section):
    """The training run whose finish is projected."""

    start: datetime.date | None = Field(
        default=None,
        description="The first day of week 0. A change to a stage needs it. Left out: today, or "
        "the first date.",
    )
    gpu_hours: float | None = Field(
        default=None, gt=0, le=1e12, description="What the training run needs"
    )
    min_gpus: int = Field(
        default=256, ge=1, le=10**9, description="The fewest GPUs that it trains on"
    )
    efficiency: float = Field(
        default=0.85,
        gt=0,
        le=1,
        description="The share of GPU time that counts, at the failure rate and the stall below",
    )
    job: Text | None = Field(
        default=None, description="The jobs whose hours count, by name, such as `pretrain-*`"
    )
    done: WorkDone | None = Field(default=None, description="Work that gputui did not record")
    model: Text | None = Field(
        default=None,
        description="The GPU model in which `gpu_hours` is counted. Left out: the first tranche's.",
    )
    failures_per_1000_node_days: float = Field(
        default=4.195,
        ge=0,
        le=1000,
        description="Assumed until it is measured. The default is from the public InfiniteHBD "
        "trace.",
    )
    checkpoint_stall_s: float = Field(
        default=224,
        gt=0,
        le=86_400,
        description="Assumed until it is measured. The default is 70 billion parameters at 5 GB/s.",
    )
    restart_s: float = Field(
        default=600, ge=0, le=86_400, description="From a failure until training resumes"
    )
    repair_days: float = Field(
        default=5.5,
        ge=0,
        le=365,
        description="Assumed until it is measured. The default is from the public InfiniteHBD "
        "trace.",
    )


class Stage(Section):
    """One thing that a tranche waits for, such as its optics."""

    due: datetime.date | None = Field(default=None, description="The day when it is due")
    week: Week | None = Field(
        default=None, description="In place of `due`: the week, counted from `start` of `[plan]`"
    )
    owner: Text | None = Field(default=None, description="Who is responsible for it")


class Tranche(Section):
    """One delivery of nodes. Until it is due, its silent nodes need no action."""

    name: Text = Field(description="Stands for its nodes in a command, as in `gputui trust t2`")
    nodes: Nodes = Field(default=[], description="A node is in one tranche at most")
    gpus: int | None = Field(
        default=None,
        ge=1,
        le=10**9,
        description="How many GPUs it brings. Left out: its nodes, at `gpus_per_node` or 8 each.",
    )
    week: Week | None = Field(
        default=None,
        description="The week when the GPUs arrive, counted from `start` of `[plan]`. It may be a "
        "fraction.",
    )
    due: datetime.date | None = Field(default=None, description="In place of `week`: the day")
    stages: dict[Text, Stage] = Field(default={}, description="What else it waits for, by name")
    terms: Literal["owned", "reserved", "quota"] = Field(
        default="owned",
        description="How it is held. `capacity commit` counts the idle hours of `reserved` ones.",
    )
    order: Text | None = Field(
        default=None, description="The purchase order's number, for the acceptance report"
    )
    vendor: Text | None = Field(default=None, description="Who delivers it, for that report")
    buyer: Text | None = Field(default=None, description="Who accepts it, for that report")
    region: Text | None = Field(default=None, description="Where it is. This is only shown.")
    model: Text | None = Field(
        default=None, description="Its GPU model. Left out: the one that gputui sees."
    )
    speed: float = Field(
        default=1.0,
        gt=0,
        le=1000,
        description="What one of its GPUs is worth in the plan's model, until that is measured",
    )

    def all_stages(self) -> dict[str, Stage]:
        """The tranche's own date is that of its GPUs."""
        gpus = self.stages.get("gpus", Stage())
        if gpus.due is None and gpus.week is None:
            gpus = gpus.model_copy(update={"due": self.due, "week": self.week})
        undated = gpus == Stage() and self.stages and "gpus" not in self.stages
        return self.stages if undated else self.stages | {"gpus": gpus}

    def arrival(self, start: datetime.date | None) -> datetime.date | None:
        gpus = self.all_stages().get("gpus", Stage())
        if gpus.due is None and start is not None and gpus.week is not None:
            return start + min(datetime.timedelta(weeks=gpus.week), datetime.date.max - start)
        return gpus.due


Amount = Annotated[float, Field(ge=1e-6, le=1e6)]


class PoolSettings(Section):
    """The GPUs of one model, named by whole words of it. Any other name adds a pool."""

    price: Amount | None = Field(default=None, description="The price of one GPU for an hour")
    bandwidth_tbs: float | None = Field(
        default=None,
        ge=1e-6,
        le=1e4,
        description="A GPU's real memory bandwidth, until a check measures it",
    )
    memory_gb: Amount | None = Field(
        default=None, description="A GPU's memory, until a check measures it"
    )
    format: Literal["fp16", "bf16", "fp8", "fp4"] | None = Field(
        default=None,
        description="The narrowest float that it runs, for a model that gputui does not know",
    )


class CapacitySettings(Section):
    """Prices for one GPU, in any one currency. For one that is left out, an example is used."""

    on_demand_price: Amount | None = Field(
        default=None, description="An hour, rented. The example is 3.00."
    )
    committed_price: Amount | None = Field(
        default=None, description="An hour, committed. The example is 2.00."
    )
    purchase_price: float | None = Field(
        default=None, ge=1e-6, le=1e9, description="To buy it. The example is 30,000."
    )
    running_price: float | None = Field(
        default=None,
        ge=0,
        le=1e6,
        description="An owned GPU's power, space and staff, for an hour. The example is 0.35.",
    )
    years: float | None = Field(
        default=None,
        ge=1e-6,
        le=100,
        description="The years over which a purchase is written off. The example is 4.",
    )
    contract_end: Week | None = Field(
        default=None, description="The plan's week in which take-or-pay ends. The example is 52."
    )
    pools: dict[Text, PoolSettings] = Field(
        default={}, description="Prices and figures for each pool, by name"
    )
