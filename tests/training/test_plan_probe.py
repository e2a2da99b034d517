"""The probe, on real models. The CPU is real; the GPU is a fake that keeps tensors on the CPU."""

import copy
import functools
import random
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from gputui.training import PlanError, device, plan_from_device
from tests.support.ranks import CPU, only_rank

KIB = 1024
ROWS, WIDTH = 256, 16
LAYER = ROWS * WIDTH * 4  # one sample's bytes at one layer


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def deep():
    def block():
        return nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))

    return nn.Sequential(*(block() for _ in range(4)))


def plan_for(model, loss_of=None, **options):
    loss_of = loss_of or (lambda count: model(torch.randn(count, ROWS, WIDTH)).sum())
    return plan_from_device(model, loss_of, **{"global_batch": 8, **options})


def test_a_samples_cost_agrees_with_torchs_own_profiler():
    model = deep()

    def profiled_peak(count):
        with torch.profiler.profile(profile_memory=True) as profile:
            model(torch.randn(count, ROWS, WIDTH)).sum().backward()
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return numpy.cumsum([event.nbytes() for event in events]).max()

    plan = plan_for(model)
    assert (plan.micro_batch, plan.accumulation, plan.format) == (8, 1, "fp32")
    model(torch.randn(1, WIDTH)).sum().backward()  # as under accumulation
    assert plan.sample_bytes == pytest.approx((profiled_peak(8) - profiled_peak(4)) / 4, rel=0.02)


def test_a_shrinking_budget_brings_accumulation_then_checkpointing_then_a_refusal():
    model = deep()
    roomy, tight = (plan_for(model, blocks=model, memory_bytes=n * LAYER) for n in (60, 18.0))
    assert (roomy.micro_batch, roomy.accumulation, roomy.checkpointing) == (2, 4, False)
    assert (tight.micro_batch, tight.accumulation, tight.checkpointing) == (1, 8, True)
    with pytest.raises(PlanError, match=r"does not fit the CPU .* give `blocks` to checkpoint"):
        plan_for(model, memory_bytes=18 * LAYER)
    with pytest.raises(PlanError, match=r"even with checkpointing: it takes .* a sample"):
        plan_for(model, blocks=model, memory_bytes=LAYER)

    def peak():
        return device.Cpu().peak_bytes(lambda: model(torch.ones(ROWS, WIDTH)).sum().backward())

    names = list(model.state_dict())
    roomy.apply_checkpointing(model)
    assert peak() > 18 * LAYER
    tight.apply_checkpointing(model)
    assert peak() < 14 * LAYER
    assert list(model.state_dict()) == names


def test_optimizer_state_is_measured_with_no_step_that_hooks_could_see():
    model, steps = deep(), []
    weights = sum(each.nbytes for each in model.parameters())
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        sgd, momentum, adam = (
            plan_for(model, optimizer=make, global_batch=2).fixed_bytes
            for make in (
                torch.optim.SGD,
                functools.partial(torch.optim.SGD, momentum=0.9),
                torch.optim.AdamW,
            )
        )
    assert [n / weights for n in (sgd, momentum, adam)] == pytest.approx([2, 3, 4], abs=0.1)
    assert steps == []


class Restless(nn.Module):
    """Its forward pass changes all that one can."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(8, 4, max_norm=0.1)  # rescales its weights in place
        self.body = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 8))
        self.body[2].weight = self.tokens.weight
        self.calls = 0

    def forward(self, count):
        self.calls += 1
        return self.body(self.tokens(torch.randint(8, [count]))).sum() * random.random()


@pytest.mark.parametrize(
    "mishap",
    [lambda: None, lambda: torch.empty(2**60, dtype=torch.uint8), lambda: 1 / 0],
    ids=["none", "out of memory", "bug"],
)
def test_the_probe_leaves_no_trace(mishap, request):
    model, outsider = Restless().eval(), torch.ones((), requires_grad=True)
    model.tokens.weight.grad = torch.ones(8, 4)

    def loss_of(count):
        loss = model(count) * outsider * numpy.random.rand()
        if count > 4:
            mishap()
        return loss

    def snapshot():
        return (
            {name: value.tolist() for name, value in model.state_dict().items()},
            [(id(w), w.grad if w.grad is None else w.grad.tolist()) for w in model.parameters()],
            [module.training for module in model.modules()],
            (model.calls, outsider.grad),
            (torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1:][1]),
        )

    before = copy.deepcopy(snapshot())
    if request.node.callspec.id == "bug":
        with pytest.raises(PlanError, match="rank 0: ZeroDivisionError") as failure:
            plan_for(model, loss_of, min_micro_batch=2)
        assert isinstance(failure.value.__cause__, ZeroDivisionError)
    else:
        with torch.no_grad():
            plan = plan_for(model, loss_of, min_micro_batch=2)
        assert plan.micro_batch == (8 if request.node.callspec.id == "none" else 4)
    assert snapshot() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch": 0}, "global_batch must be a whole number above 0, not 0"),
        ({"memory_bytes": float("nan")}, "memory_bytes must be a whole number"),
        ({"memory_bytes": "8G"}, "memory_bytes must be a whole number"),
        ({"formats": "int4"}, "formats must be some of fp8, bf16, fp16 or fp32"),
        ({"formats": ["bf16"]}, "the CPU on rank 0 has no tensor cores for bf16. Add 'fp32'"),
        ({"device": "mps"}, "Cannot plan for mps"),
        ({"blocks": [nn.Tanh()]}, "blocks must be modules of the model"),
        ({"loss_of": lambda count: 1.0}, "loss_of must return the model's loss"),
        ({"optimizer": lambda _: torch.optim.SGD(deep().parameters())}, "weights it is given"),
        ({"model": nn.Linear(2, 2, device="meta")}, "meta or lazy weights"),
        ({"model": nn.Tanh()}, "no weights to train"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(PlanError, match=message):
        plan_for(**{"model": deep(), **options})


def test_planning_too_early_or_too_late_is_refused(monkeypatch):
    with only_rank(), pytest.raises(PlanError, match=r"DistributedDataParallel\. Plan first"):
        plan_for(DistributedDataParallel(deep()))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(PlanError, match="Call init_process_group first"):
        plan_for(deep())


class FakeGpu(device.LiveTensors):
    """The second GPU of two. It reports `free` bytes, but runs out at `limit`."""

    def __init__(self, patch, capability, free, limit):
        super().__init__()
        self.limit, self.indices = limit, set()
        major, minor = capability
        on_one_gpu = {
            "set_device": lambda: None,
            "synchronize": lambda: None,
            "get_device_properties": lambda: SimpleNamespace(name="Fake", major=major, minor=minor),
            "mem_get_info": lambda: (free, 2 * free),
            "memory_allocated": lambda: self.live,
            "max_memory_allocated": lambda: self.peak,
            "reset_peak_memory_stats": lambda: setattr(self, "peak", self.live),
            "get_rng_state": lambda: None,
        }
        for name, answer in on_one_gpu.items():
            patch.setattr(
                torch.cuda, name, lambda i, answer=answer: self.indices.add(i) or answer()
            )
        patch.setattr(torch.cuda, "set_rng_state", lambda state, index: self.indices.add(index))
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: 2)
        patch.setattr(device.Gpu, "place", property(lambda _: CPU, lambda *_: None), raising=False)
        patch.setenv("LOCAL_RANK", "1")

    def __torch_dispatch__(self, *operation, **named):
        result = super().__torch_dispatch__(*operation, **named)
        if self.live > self.limit:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return result


@pytest.mark.parametrize(
    ("capability", "free", "limit", "expected"),
    [
        ((9, 0), 60, 60, ("fp8", torch.bfloat16, 4)),
        ((7, 5), 60, 60, ("fp16", torch.float16, 4)),
        ((6, 1), 60, 60, ("fp32", torch.float32, 2)),
        ((8, 0), 999, 30, ("bf16", torch.bfloat16, 2)),
    ],
)
def test_a_gpu_is_probed_in_its_own_format(monkeypatch, capability, free, limit, expected):
    model, dtypes = deep(), set()
    model.register_forward_hook(lambda _, given, output: dtypes.add(output.dtype))
    with FakeGpu(monkeypatch, capability, free * LAYER, limit * LAYER) as gpu:
        plan = plan_for(model)
    assert (plan.format, *dtypes, plan.micro_batch) == expected
    assert gpu.indices == {1}
    assert gpu.live < KIB


def test_an_mi250_is_not_taken_for_an_h100(monkeypatch):
    model = deep()
    found = SimpleNamespace(name="MI250", major=9, minor=0, gcnArchName="gfx90a:sramecc+:xnack-")
    with FakeGpu(monkeypatch, (9, 0), 60 * LAYER, 60 * LAYER):
        monkeypatch.setattr(torch.version, "hip", "7.1")
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: found)
        assert plan_for(model).format == "bf16"


def test_a_gpu_with_no_room_even_for_the_probe_is_named(monkeypatch):
    model = deep()
    with FakeGpu(monkeypatch, (9, 0), 99 * LAYER, KIB), pytest.raises(PlanError) as refusal:
        plan_for(model)
    assert "does not fit Fake on rank 0" in str(refusal.value)
    assert "the probe ran out of memory" in str(refusal.value)
