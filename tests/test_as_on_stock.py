"""Single lines that run on stock DeepSpeed, and what the plugin makes of them."""

import contextlib
import ctypes
import functools
import os
import pickle
import signal
import socket
import threading
import time
import warnings

import deepspeed
import pytest
import tiny
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import GatheredParameters
from harness import Job, same, saved, transfers, weights, whole
from torch import nn

import ds_peft_patch
import ds_peft_patch_launcher as launcher
from ds_peft_patch import PatchWarning, RankMismatchError
from ds_peft_patch.ranks import rounds
from ds_peft_patch.weights import transfer


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        yield
    assert not [str(warning.message) for warning in warned if warning.category is PatchWarning]


def goes_on(job, plain, model, engine):
    job.train_plain(plain)
    job.train(engine)
    job.same_weights(model, plain)


@contextlib.contextmanager
def by_hand(params):
    params[0].all_gather(param_list=params)
    yield
    params[0].partition(param_list=params)


@pytest.mark.versions
@pytest.mark.parametrize(
    ("threshold", "gather", "adapter"),
    [
        pytest.param(0, GatheredParameters, {}, marks=pytest.mark.zero3(world_size=2)),
        pytest.param(0, GatheredParameters, {"use_dora": True}, marks=pytest.mark.zero3(world_size=3)),
        pytest.param(10**5, GatheredParameters, {}, marks=pytest.mark.zero3(world_size=2)),
        pytest.param(0, GatheredParameters, {}, marks=pytest.mark.zero3(world_size=1)),
        pytest.param(0, by_hand, {}, marks=pytest.mark.zero3(world_size=2)),
    ],
)
def test_merge_that_is_undone_in_a_read_only_gather_changes_nothing(job, threshold, gather, adapter):
    _, model, engine = job.configure(threshold, bf16=True).trained(**adapter)
    layer, before = model.get_decoder().layers[0].mlp.down_proj.base_layer, weights(model)
    with torch.no_grad(), no_warning():
        logits = engine(tiny.ids()).logits
        for _ in range(3):
            with gather(list(model.parameters())):
                unmerged = layer.weight.clone()
                model.merge_adapter()
                assert not layer.weight.equal(unmerged)
                model.unmerge_adapter()
        same(engine(tiny.ids()).logits, logits, 0)
    same(weights(model), before, 0)


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("forward_inside", [False, True])
def test_merge_that_stays_is_kept(job, forward_inside):
    plain, model = (tiny.lora(each, ["up_proj", "lm_head"]) for each in job.pair())
    goes_on(job, plain, model, engine := job.engine(model))
    plain.merge_adapter()
    with pytest.warns(PatchWarning, match="modifier_rank"), GatheredParameters(list(model.parameters())):
        model.merge_adapter()
        if forward_inside:  # The engine releases the head.
            with torch.no_grad():
                engine(tiny.ids())
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_write_in_a_read_only_gather_warns_once_and_is_dropped_if_one_rank_makes_it(job):
    plain, model = job.module_pair(lambda: nn.Linear(3, 3).requires_grad_(False))
    with pytest.warns(PatchWarning, match=r"test_as_on_stock.py:\d+: .*ds_peft_patch.gathered") as warned:
        for _ in range(2):
            with GatheredParameters(model.weight):
                model.weight.data.add_(1)
    assert [warning.category for warning in warned].count(PatchWarning) == 1
    with no_warning() if job.rank else pytest.warns(PatchWarning, match="dropped"), GatheredParameters(model.weight):
        if job.rank == 0:
            model.weight.data.zero_()
    same(whole(model.weight), plain.weight + 2, 1e-6)


def attach_a_teacher(job, model):
    teacher = job.pair()[1].requires_grad_(False)
    if job.rank == 0:
        vars(job)["undo"] = functools.partial(delattr, model, "teacher")
        model.teacher = teacher


def attach_a_loss(job, model):
    if job.rank == 0:
        model.metric = nn.L1Loss()


def cast_and_back(job, model):
    if job.rank == 0:
        with pytest.warns(PatchWarning, match="only some ranks"):
            model.half().float()


def empty_a_state_dict(job, model):
    for value in model.state_dict().values() if job.rank else ():
        value.data = torch.empty(0, device=value.device)
        assert value.shape == (0,)


@pytest.mark.versions
@pytest.mark.zero3(world_size=2, timeout=40)
@pytest.mark.parametrize("act", [attach_a_teacher, attach_a_loss, cast_and_back, empty_a_state_dict])
def test_one_rank_changes_its_own_objects(job, act):
    plain, model, engine = job.trained()
    act(job, model)
    job.train_plain(plain)
    job.train(engine)
    vars(job).get("undo", bool)()
    job.same_weights(model, plain, 2e-4 if act is cast_and_back else 2e-5)  # Its rotary buffer has been rounded.


@pytest.mark.zero3(world_size=2)
def test_parameter_that_one_rank_adds_is_refused_only_by_the_step(job):
    os.environ["DS_PEFT_PATCH_LOCKSTEP"] = "0"
    _, model, engine = job.trained()
    if job.rank == 0:
        model.extra = nn.Linear(2, 2).to(tiny.device())
    engine.backward(tiny.lm_loss(engine, 0, job.rank))
    with pytest.raises(ds_peft_patch.ZeroPatchError) if job.rank == 0 else contextlib.suppress(RuntimeError):
        engine.step() if job.rank == 0 else dist.barrier()
    if job.rank == 0:
        dist.barrier()


@pytest.mark.zero3(world_size=3, timeout=40)
@pytest.mark.parametrize("with_grad", [0, 2])
def test_grad_is_on_for_a_forward_on_one_rank_only(job, with_grad):
    os.environ["DS_PEFT_PATCH_LOCKSTEP"] = "0"
    plain, model, engine = job.trained()
    for _ in range(2):
        with torch.set_grad_enabled(job.rank == with_grad):
            same(engine(tiny.ids()).logits, plain(tiny.ids()).logits)
    goes_on(job, plain, model, engine)
    if job.rank == with_grad:  # This one the others do not make, and they are at their next training forward.
        with torch.no_grad():
            same(engine(tiny.ids()).logits, plain(tiny.ids()).logits)
    goes_on(job, plain, model, engine)
    assert not engine.optimizer.parameter_offload._zero_patch.lockstep


@pytest.mark.cpu("uses gloo beside the data group")
@pytest.mark.zero3(world_size=2, timeout=40)
@pytest.mark.parametrize("how", ["thread", "asynchronous", "answered by a thread"])
def test_collective_that_does_not_block_a_rank_is_not_taken_for_one_that_does(job, how, monkeypatch):
    plain, model, engine = job.trained()
    group, waits = dist.new_group(backend="gloo"), []
    reduce = functools.partial(dist.all_reduce, torch.ones(1), group=group)
    if how == "asynchronous":
        waits += [reduce(async_op=True).wait] if job.rank else [reduce]
    elif how == "thread" or job.rank == 0:
        (thread := threading.Timer(0 if job.rank else 4, reduce)).start()
        waits.append(thread.join)
    else:
        reduce()
    time.sleep(3 * (job.rank == 1 and how != "answered by a thread"))
    for each in (plain, model):
        each.lm_head.weight.data.mul_(2)
    goes_on(job, plain, model, engine)
    waits and waits[0]()


@pytest.mark.zero3(world_size=2, timeout=20)
@pytest.mark.parametrize("how", ["waited for", "on another group"])
def test_collective_that_does_block_a_rank_still_shows(job, how, monkeypatch):
    monkeypatch.setattr(rounds, "_THREAD_GRACE", 1)
    _, model = job.module_pair(lambda: nn.Linear(3, 3))
    group = dist.new_group() if how == "on another group" else None
    if job.rank == 0:
        threading.Thread(target=time.sleep, args=[30], daemon=True).start()
        with pytest.raises(RankMismatchError):
            model.weight.data.zero_()
    dist.all_reduce(tiny.noise(1), group=group, async_op=True).wait()


@pytest.mark.zero3(world_size=2, timeout=30)
@pytest.mark.parametrize(
    ("difference", "named"),
    [
        ({"DS_PEFT_PATCH_SKIP": "block_fetch"}, "block_fetch is on on rank 0, but off on rank 1"),
        ({"DS_PEFT_PATCH_LOCKSTEP": "0"}, "DS_PEFT_PATCH_LOCKSTEP.* is on on rank 0, but off on rank 1"),
        ({"version": "9.9"}, "version of ds_peft_patch .* but 9.9 on rank 1"),
        ({"DS_PEFT_PATCH_SKIP": "safetensors_save", "DS_PEFT_PATCH_LOCKSTEP": "1", "DS_PEFT_PATCH_LOG": "error"}, ""),
    ],
)
def test_difference_between_ranks_is_named_if_it_matters(job, difference, named):
    ds_peft_patch.disable()
    if job.rank == 1:
        os.environ.update(difference)
        ds_peft_patch.__version__ = difference.get("version", ds_peft_patch.__version__)
    ds_peft_patch.enable()
    with pytest.raises(RankMismatchError, match=named) if named else contextlib.nullcontext():
        plain, model, _ = job.trained()
        job.same_weights(model, plain)


@pytest.mark.cpu("forks its own ranks")
@pytest.mark.parametrize("first", ["from_pretrained", "zero.Init"])
@pytest.mark.parametrize("ranks", [2, 3])
def test_rank_that_dies_before_the_first_model_is_noticed(first, ranks, zero3_config, tmp_path):
    def run():
        job = Job(zero3_config, tmp_path)
        path = job.save(tiny.llama())
        if job.rank == ranks - 1:
            time.sleep(1)
            os._exit(1)
        job.partition(tiny.llama()) if first == "zero.Init" else job.partitioned(tiny.LlamaForCausalLM, path)

    outcome = launcher.run_forked(run, ranks, timeout=20, grace=15)
    assert [rank.status for rank in outcome.ranks] == ["raised"] * (ranks - 1) + ["died"], outcome.report()


@pytest.mark.zero3(world_size=4, timeout=40)
def test_connections_that_say_nothing_delay_no_read(job):
    """Rank 3 is no neighbour of rank 0's, so a read opens a new link, which comes after these."""
    plain, model = job.module_pair(lambda: nn.Linear(3, 3))
    links = transfer.channel_of(model.weight._zero_patch).transport.links
    silent = [socket.create_connection(links.listener.getsockname()) for _ in range(200)]
    silent[-1].sendall(b"GET /health")
    dist.barrier()
    if job.rank == 0:
        same(ds_peft_patch.full_state_dict(model), plain.state_dict(), 0)
    dist.barrier()


@pytest.mark.cpu("forks its own ranks")
@pytest.mark.parametrize("handler", [signal.SIG_DFL, lambda *_: os._exit(3)], ids=["none", "exit"])
@pytest.mark.parametrize("skipped", ["", "serve_peers"])
def test_signal_while_a_save_is_moved_into_place(handler, skipped, zero3_config, tmp_path):
    def run():
        ds_peft_patch.disable()
        os.environ["DS_PEFT_PATCH_SKIP"] = skipped
        ds_peft_patch.enable()
        _, model = Job(zero3_config, tmp_path).pair()
        model.save_pretrained(tmp_path / "out", max_shard_size="20KB")
        for param in model.parameters():
            param.data.fill_(7)
        signal.signal(signal.SIGTERM, handler)

        def replace(source, target, original=os.replace):
            original(source, target)
            if target.parent.name == "out" and target.suffix == ".safetensors":
                os.kill(os.getpid(), signal.SIGTERM)

        os.replace = replace
        model.save_pretrained(tmp_path / "out", max_shard_size="20KB")

    assert launcher.run_forked(run, 2, timeout=30).ranks[0].status == "died"
    assert all(value.eq(7).all() for value in saved(tmp_path / "out").values())


def storages(model):
    return {param.untyped_storage().data_ptr(): param.untyped_storage().nbytes() for param in model.parameters()}


@pytest.mark.zero3(world_size=2)
def test_pointers_are_compared_without_a_gather(job):
    plain, model = job.pair(tie_word_embeddings=True)
    with transfers() as moved:
        for each in (plain, model):
            state, head = each.state_dict(), each.lm_head.weight
            pointers = [value.data_ptr() for value in state.values()]
            each.found = [
                len(set(pointers)),
                len(sorted(pickle.loads(pickle.dumps(pointers)))),
                *storages(each).values(),
            ]
            each.found += [head[1].data_ptr() - head.data_ptr(), head.data_ptr() + 128 == head[1].data_ptr()]
    assert model.found == plain.found
    assert not moved


def read_float(pointer):
    return ctypes.c_float.from_address(pointer).value


def pointer_of(tensor):
    return tensor.data_ptr()


@pytest.mark.cpu("reads the host's memory")
@pytest.mark.zero3(world_size=2)
def test_pointer_that_reaches_foreign_code_leads_to_the_values(job):
    plain, model = job.module_pair(lambda: nn.Linear(3, 3))
    assert read_float(model.weight.data_ptr()) == plain.weight[0, 0]
    ctypes.memmove(ctypes.byref(value := ctypes.c_float()), int(pointer_of(model.bias) + 4), 4)
    assert value.value == plain.bias[1]


@pytest.mark.versions
@pytest.mark.zero3(world_size=2)
def test_optimizer_makes_no_state_for_whole_weights(job):
    class ByShape(torch.optim.SGD):
        def __init__(self, params):
            super().__init__(params, lr=0.1)
            for param in self.param_groups[0]["params"]:
                self.state[param]["average"] = torch.zeros(param.shape)

    _, model = job.pair()
    assert not any(state["sum"].numel() for state in torch.optim.Adagrad(model.parameters()).state.values())
    deepspeed.initialize(model=model, optimizer=(optimizer := ByShape(model.parameters())), config=job.config)
    assert not any("average" in state for state in optimizer.state.values())


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("with_engine", [False, True])
def test_fingerprint_of_a_model_moves_no_weight_and_follows_its_values(job, with_engine):
    hasher, joblib = pytest.importorskip("datasets.fingerprint").Hasher, pytest.importorskip("joblib")
    model = job.trained()[1] if with_engine else job.pair()[1]

    def hashes():
        return hasher.hash(lambda row: model(row)), joblib.hash(list(model.parameters()))

    with transfers() as moved:
        before = hashes()
        assert hashes() == before
        model.lm_head.weight.data.mul_(2)
        assert all(old != new for old, new in zip(before, hashes(), strict=True))
    assert not moved


FREEING = {
    "empty": lambda param: setattr(param, "data", torch.empty(0, dtype=torch.half, device=param.device)),
    "one element": lambda param: setattr(param, "data", param.new_zeros(1)),
    "resize": lambda param: param.data.resize_(0),
    "storage": lambda param: param.untyped_storage().resize_(0),
    "shard": lambda param: (setattr(param, "ds_tensor", None), setattr(param, "data", param.new_empty(0)), param.shape),
}


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("how", FREEING)
def test_model_is_freed_by_hand(job, how):
    _, model, _ = job.configure(threshold=40 * (how == "empty")).trained()
    for param in model.parameters():
        FREEING[how](param)
    plain, model, _ = job.trained()
    job.same_weights(model, plain)


class Gained(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight * weight.gain

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T * weight.gain, x.T @ grad * weight.gain


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(5, 5) / 5)

    def forward(self, x):
        return Gained.apply(x + torch.func.grad(lambda y: (y @ self.weight).sin().sum())(x), self.weight)


@pytest.mark.versions
@pytest.mark.zero3(world_size=2)
def test_torch_func_and_a_weights_attribute_inside_a_block(job):
    def loss(model, step, rank):
        return model(tiny.noise(2, 5, seed=9 * step + rank)).square().mean()

    plain, model = job.module_pair(lambda: nn.Sequential(Unusual(), Unusual()))
    model._no_split_modules = ["Unusual"]
    for param in [*plain.parameters(), *model.parameters()]:
        param.gain = 0.5
    job.train_plain(plain, loss)
    with transfers() as moved:
        job.train(job.engine(model), loss)
    assert moved
    job.same_weights(model, plain)


@pytest.mark.zero3(world_size=2)
def test_weights_attribute_reaches_backward_without_an_engine(job):
    results = []
    for model in job.module_pair(lambda: Unusual().requires_grad_(False)):
        model.weight.gain, x = 0.5, tiny.noise(2, 5).requires_grad_()
        model.forward = lambda x, model=model: Gained.apply(x, model.weight)
        results.append(torch.autograd.grad(model(x).square().sum(), x))
    same(*results)


@pytest.mark.zero3(world_size=2)
def test_training_goes_on_in_the_engines_dtype_after_a_cast(job):
    plain, model, engine = job.configure(bf16=True).trained()
    buffers = {module: dict(module._buffers) for module in model.modules()}
    masters = [deepspeed.utils.safe_get_full_fp32_param(param) for param in model.parameters() if param.requires_grad]
    model.float()
    for module, before in buffers.items():
        module._buffers.update(before)
    with pytest.warns(PatchWarning, match="cast back"):
        engine(tiny.ids())
    same([deepspeed.utils.safe_get_full_fp32_param(p) for p in model.parameters() if p.requires_grad], masters, 0)
    assert {param.dtype for param in model.parameters()} == {torch.bfloat16}
    job.train_plain(plain)
    job.train(engine)
    job.same_weights(model, plain, check_dtype=False)


@pytest.mark.zero3(world_size=2)
def test_zero_times_a_weight_without_an_engine_is_no_gradient(job):
    (plain, model), (_, other) = job.pair(), job.pair()
    job.train_plain(plain)
    job.train(job.engine(model), lambda *args: tiny.lm_loss(*args) + 0 * other.lm_head.weight.sum())
    job.same_weights(model, plain)
