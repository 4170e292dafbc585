import copy
import ctypes
import io
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness import gathered_names, same, transfers, weights
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import ds_peft_patch
from ds_peft_patch.ranks.transport import Transport
from ds_peft_patch.weights.state import Weights
from ds_peft_patch.weights.tensor import pointers


def linear():
    return nn.Linear(5, 7)


@pytest.mark.zero3(world_size=2)
def test_shapes_views_and_text_need_no_other_rank(job):
    def facts(p):
        views = [p.data, p.T, p[2:, 1], p.detach().view(-1)[3:].unsqueeze(0), *p.chunk(2), p.float(), p.contiguous()]
        return [
            (p.shape, p.size(1), p.ndim, p.numel(), len(p), p.stride(), p.nbytes, torch.numel(p), type(p).__name__),
            [(view.shape, view.stride(), view.storage_offset(), view.requires_grad, view.is_leaf) for view in views],
            (torch.zeros_like(p).tolist(), torch.ones(35).view_as(p).shape, torch.ones(1).double().to(p).dtype),
        ]

    plain, model = job.module_pair(linear)
    with mock.patch.object(Transport, "exchange", side_effect=AssertionError("a round")):
        assert facts(model.weight) == facts(plain.weight)
        for text in (repr(model.weight), f"{model.weight.data}", str(model.state_dict())):
            assert "<partitioned>, size=(7, 5)" in text
        assert model.weight.is_cuda or not hasattr(model.weight, "__cuda_array_interface__")
        assert type(type(model.weight)(torch.ones(1))) is nn.Parameter


@pytest.mark.zero3(world_size=3)
def test_statistics_move_no_weight_on_all_ranks_or_one(job):
    @torch.no_grad()
    def statistics(module):
        found = list(torch._foreach_norm(list(module.parameters()), 1))
        for p in module.parameters():  # One rank's shard of the bias is all padding.
            found += [p.norm(), p.data.sum(), p.mean(), p.max(), torch.min(p), p.norm(-torch.inf), p.norm(p=0)]
        return torch.stack(found)

    plain, model = job.module_pair(lambda: nn.Linear(5, 2))
    with transfers() as moved:
        same(statistics(model), statistics(plain))
        if job.rank == 1:
            same(statistics(model), statistics(plain))
        dist.barrier()
    assert not moved


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("threshold", [0, 200])
def test_state_dict_is_true_lazy_and_loads_without_the_plugin(job, threshold):
    plain, model, engine = job.configure(threshold).trained(tied=True)
    with transfers() as moved:
        state = model.state_dict()
    assert not moved
    best, want = copy.deepcopy(state), copy.deepcopy(plain.state_dict())
    job.train(engine)
    job.train_plain(plain)
    if job.rank == 0:
        torch.save(state, job.folder / "state.pt")
        loaded = torch.load(job.folder / "state.pt", weights_only=True)
        same(loaded, plain.state_dict())
        assert b"ds_peft_patch" not in (job.folder / "state.pt").read_bytes()
        head, table = (loaded[f"base_model.model.{name}.weight"] for name in ("lm_head", "model.embed_tokens"))
        assert head.data_ptr() == table.data_ptr()
        for name, each in (("got", model), ("want", plain)):
            save_model(each, str(job.folder / name))
        same(load_file(job.folder / "got"), load_file(job.folder / "want"))
        with pytest.raises(RuntimeError, match="share memory"):
            save_file(state, job.folder / "tied")
        assert type(pickle.loads(pickle.dumps(model.get_input_embeddings().weight))) is nn.Parameter
    model.load_state_dict(best)
    same(dict(state), want)
    assert threshold or not gathered_names(model)


@pytest.mark.zero3(world_size=2)
def test_safetensors_holds_no_whole_weight_afterwards(job):
    plain, model = job.pair()
    save_file(model.state_dict(), job.folder / str(job.rank))
    same(load_file(job.folder / str(job.rank)), plain.state_dict(), 0)
    assert not Weights.current.exposed


@pytest.mark.zero3(world_size=2)
def test_deepspeeds_own_helper_for_users_sees_whole_weights(job):
    from deepspeed.runtime.utils import get_weight_norm

    plain, model = job.pair()
    assert get_weight_norm(list(model.parameters())) == pytest.approx(get_weight_norm(list(plain.parameters())))


@pytest.mark.zero3(world_size=2)
def test_engines_checkpoint_holds_placeholders_and_resumes_without_the_plugin(job):
    plain, model = job.pair()
    for module in model.modules():  # With it, DeepSpeed's own call passes through a user's code.
        module._register_state_dict_hook(lambda _, state, *__: {key: value.detach() for key, value in state.items()})
    engine = job.engine(model)
    job.train(engine)
    job.train_plain(plain)
    engine.save_checkpoint(job.folder, "step", client_state={"head": model.lm_head.state_dict()})
    stored = torch.load(job.folder / "step/zero_pp_rank_0_mp_rank_00_model_states.pt", weights_only=False)
    assert not any(value.numel() for value in stored["module"].values())
    same(stored["head"], plain.lm_head.state_dict())
    job.train(engine)
    with ds_peft_patch.disabled():
        engine.load_checkpoint(job.folder, "step")
    job.same_weights(model, plain)


@pytest.mark.cpu("reads host memory")
@pytest.mark.zero3(world_size=2)
def test_raw_pointers_get_the_whole_weight_or_an_error(job, monkeypatch):
    def behind(tensor):
        return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))

    plain, model = job.module_pair(linear)
    same(torch.tensor(behind(model.weight)), plain.weight.flatten(), 0)
    same(torch.from_dlpack(model.weight.detach()[1]), plain.weight[1], 0)
    assert model.weight.data_ptr() == model.weight.data.data_ptr() != model.bias.data_ptr()
    for each in (plain, model):
        behind(each.bias)[2] = 9
    same(model(torch.ones(5)), plain(torch.ones(5)))
    same(weights(model), weights(plain), 0)
    for bare in (model.weight, model.weight.data):  # as a C++ extension takes it
        with pytest.raises(RuntimeError, match="Cannot access data pointer"):
            torch.utils.dlpack.to_dlpack(bare)
    with pytest.raises(ValueError, match="read-only"):
        model.bias.detach().numpy()[0] = 1
    monkeypatch.setattr(pointers, "LIMIT", 40)
    with pytest.raises(ds_peft_patch.UnsupportedError, match="raw pointers to more"):
        [param.data_ptr() for param in model.parameters()]
    assert not gathered_names(model)


@pytest.mark.zero3(world_size=2)
def test_conversions(job):
    def conversions(p):
        torch.save(p.detach()[1:3].T, file := io.BytesIO())
        file.seek(0)
        found = [
            torch.tensor(np.asarray(p.data.cpu())),
            torch.tensor(p.data),
            torch.tensor(p.tolist()),
            torch.load(file),
        ]
        found += [torch.stack(list(p.data)), p.half(), nn.Parameter(p[:2]), nn.Parameter(p.data).clone()]
        return [*found, torch.tensor(float(f"{p[0, 0]:.3f}")), torch.ones(7, 5).copy_(p), p.data.view(torch.int32) + 0]

    plain, model = job.module_pair(linear)
    same(conversions(model.weight), conversions(plain.weight), 0)
