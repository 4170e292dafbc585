"""A test suite of your own, on real ZeRO-3 ranks.

pytest --ds-peft-patch examples/test_my_model.py
"""

import copy

import deepspeed
import pytest
import torch
from torch import nn


@pytest.mark.zero3(world_size=2, timeout=120)
@pytest.mark.parametrize("width", [5, 16])
def test_partitioned_model_gives_the_same_output(width, zero3_config, zero3_tmp_path):
    device = deepspeed.get_accelerator().current_device_name()
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Embedding(11, width), nn.Linear(width, 3)).to(device)
    model = copy.deepcopy(plain)
    deepspeed.zero.Init(module=model, config_dict_or_path=zero3_config)

    ids = torch.tensor([1, 10, torch.distributed.get_rank()], device=device)
    torch.testing.assert_close(model(ids), plain(ids))

    (zero3_tmp_path / f"rank{torch.distributed.get_rank()}").touch()
    torch.distributed.barrier()
    assert len(list(zero3_tmp_path.iterdir())) == 2
