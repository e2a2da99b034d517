"""What a rank on a GPU asks of torch. The GPUs and the group are stand-ins."""

from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from gputui.checks.workloads import common


@pytest.mark.parametrize(
    ("options", "backend"), [({}, "nccl"), ({"also_gloo": True}, "cpu:gloo,cuda:nccl")]
)
def test_a_rank_takes_its_own_gpu_and_starts_gloo_only_on_request(monkeypatch, options, backend):
    select, join = Mock(), Mock()
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "set_device", select)
    monkeypatch.setattr(dist, "init_process_group", join)
    monkeypatch.setattr(dist, "destroy_process_group", Mock())
    with common.process_group(**options) as device:
        assert device == torch.device("cuda", 3)
    select.assert_called_once_with(device)
    assert join.call_args.args == (backend,)
