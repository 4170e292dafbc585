"""What a distributed test works with: real ZeRO-3, and a single process to compare with."""

import contextlib
import copy
import itertools
import math
import threading
import time
import weakref
from unittest import mock

import deepspeed
import tiny
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers.integrations import HfDeepSpeedConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from ds_peft_patch.weights import transfer
from ds_peft_patch.weights.buffers import Buffers

OFFLOAD = {name: {"device": "cpu", "pin_memory": True} for name in ("offload_param", "offload_optimizer")}


class Job:
    def __init__(self, config, folder):
        self.config, self.folder, self.dtype = config, folder, torch.float32
        self.config["zero_force_ds_cpu_optimizer"] = False
        self._untrained, self._masters = {}, {}  # Not weak: torch refuses to swap a tensor that has a weak reference.

    @property
    def rank(self):
        return dist.get_rank()

    @property
    def world(self):
        return dist.get_world_size()

    def configure(self, threshold=0, bf16=False, offload=False, zero=None, fp16=False, **top):
        self.config["zero_optimization"] |= {"stage3_param_persistence_threshold": threshold}
        self.config["zero_optimization"] |= (OFFLOAD if offload else {}) | (zero or {})
        self.config |= {"bf16": {"enabled": bf16}, **top}
        if fp16:
            self.config |= {"fp16": {"enabled": True, "initial_scale_power": 6}}
            deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It asks only whether a CPU is fast at it.
        self.dtype = torch.bfloat16 if bf16 else torch.float16 if fp16 else torch.float32
        return self

    def save(self, model, name="base"):
        if self.rank == 0:
            model.save_pretrained(self.folder / name)
        dist.barrier()
        return self.folder / name

    def plain(self, cls, path):
        return cls.from_pretrained(path, torch_dtype=self.dtype).to(tiny.device())

    @contextlib.contextmanager
    def zero3(self):
        """While a ZeRO-3 config is live, transformers partitions what it loads."""
        live = HfDeepSpeedConfig(self.config)
        yield live
        unset_hf_deepspeed_config()

    def partitioned(self, cls, path):
        with self.zero3():
            model = cls.from_pretrained(path, torch_dtype=self.dtype)
        assert all(hasattr(param, "ds_id") for param in model.parameters())
        return model.to(tiny.device())

    def pair(self, build=tiny.llama, **config):
        """(unpartitioned, partitioned) of a transformers model."""
        torch.manual_seed(0)
        model = build(**config)
        path = self.save(model)
        return self.plain(type(model), path), self.partitioned(type(model), path)

    def module_pair(self, build):
        """The same for any module."""
        torch.manual_seed(0)
        plain = build().to(tiny.device(), self.dtype)
        return plain, self.partition(copy.deepcopy(plain))

    def partition(self, model):
        deepspeed.zero.Init(module=model, config_dict_or_path=self.config)
        assert all(hasattr(param, "ds_id") for param in model.parameters())
        return model

    def engine(self, model, lr=0.1):
        optimizer = torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=lr)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=copy.deepcopy(self.config))[0]

    def before_training(self, plain):
        """Note the weights against which `same_weights` measures what training has changed."""
        for param in plain.parameters():
            value, trained = param.detach().to("cpu", torch.float64, copy=True), self._masters.get(param)
            if self._untrained.setdefault(param, value).shape != value.shape:
                self._untrained[param] = value
            elif trained is not None and trained.shape == value.shape:  # What has been written since is no training.
                self._untrained[param] += value - trained.to(param.dtype).cpu()

    def train_plain(self, model, loss=tiny.lm_loss, steps=2, lr=0.1):
        """One process on every rank's batches, with fp32 masters as DeepSpeed has. `loss(model, micro step, rank)`."""
        self.before_training(model)
        params = [param for param in model.parameters() if param.requires_grad]
        window, limit = self.config.get("gradient_accumulation_steps", 1), self.config["gradient_clipping"]
        for first in range(0, steps * window, window):
            grads = {}
            for step, rank in itertools.product(range(first, first + window), range(self.world)):
                if (value := loss(model, step, rank)).requires_grad:
                    (value / self.world / window).backward()
                for param in [param for param in params if param.grad is not None]:
                    grads[param], param.grad = param.grad.float() + grads.get(param, 0), None
            norm = sum(float(grad.square().sum()) for grad in grads.values()) ** 0.5
            for param, grad in grads.items():
                self._masters[param] = self._master(param).sub(grad * min(limit / (norm + 1e-6) or 1, 1), alpha=lr)
                with torch.no_grad():
                    param.copy_(self._masters[param])

    def _master(self, param):
        """It keeps its extra digits wherever nothing has written to the parameter."""
        value, master = param.detach().to(torch.float32, copy=True), self._masters.get(param)
        if master is None or master.shape != value.shape:
            return value
        return master.where(master.to(param.dtype) == param, value)

    def train(self, engine, loss=tiny.lm_loss, steps=2):
        for step in range(steps * self.config.get("gradient_accumulation_steps", 1)):
            engine.backward(loss(engine, step, self.rank))
            engine.step()

    def trained(self, build=tiny.llama, tied=False, **adapter):
        """A LoRA model after two steps: (unpartitioned, partitioned, the latter's engine)."""
        plain, model = (tiny.lora(model, **adapter) for model in self.pair(build, tie_word_embeddings=tied))
        self.train_plain(plain)
        engine = self.engine(model)
        self.train(engine)
        return plain, model, engine

    def same(self, got, want, tolerance=2e-5):
        """For results other than trained weights. In half precision they may differ by a few roundings."""
        same(got, want, tolerance if self.dtype == torch.float32 else 2e-2)

    def same_weights(self, model, plain, tolerance=2e-5, check_dtype=True):
        """In bf16 a step changes a weight by little more than a rounding. So hold the error against that change."""
        got, want = weights(model), weights(plain)
        got = got if check_dtype else {name: value.to(want[name].dtype) for name, value in got.items()}
        self.same(got, want, tolerance)
        share, eps = 50 * tolerance if self.dtype == torch.float32 else 0.1, max(torch.finfo(self.dtype).eps, 1e-6)
        errors, changes = [], []
        for name, param in plain.named_parameters():
            if (start := self._untrained.get(param)) is None or start.shape != param.shape:
                continue
            theirs = want[name].cpu().double()
            error, change = (got[name].cpu() - theirs).abs(), (theirs - start).norm()
            trained = param.requires_grad or param in self._masters  # A merge rounds the others at a larger size.
            rounding = eps * (theirs.abs() if trained and share == 0.1 else theirs.abs().max())
            excess = (error - rounding - 1e-9).clamp(min=0).norm()  # The gradient of a key's bias is only noise.
            assert excess <= share * change, f"{name} is off by {excess:.3g}, and was changed by {change:.3g}"
            if trained:
                errors.append(error.norm())
                changes.append(change)
        if changes:
            assert math.hypot(*errors) < 2 * share * math.hypot(*changes), "training has changed the weights otherwise"


def whole(param):
    """A parameter's value, rebuilt from its shards by none of the code under test."""
    if not hasattr(param, "ds_tensor"):
        return param.detach().clone()
    own = param.ds_tensor.detach().to(tiny.device())
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own)
    return torch.cat(parts)[: param.ds_numel].view(param.ds_shape)


def weights(model):
    return {name: whole(param) for name, param in model.named_parameters()}


def same(got, want, tolerance=2e-5):
    torch.testing.assert_close(got, want, atol=tolerance, rtol=0, check_device=False)


def gathered_names(model):
    with torch._C.DisableTorchFunctionSubclass():  # what is really held, whatever the weight reports
        return [name for name, param in model.named_parameters() if hasattr(param, "ds_id") and param.numel()]


def saved(folder):
    return {key: value for file in sorted(folder.glob("*.safetensors")) for key, value in load_file(file).items()}


@contextlib.contextmanager
def transfers():
    """The ds_id of each parameter that the plugin gathers inside the block."""
    seen, start = [], transfer.Gather.start

    def recording(gather):
        seen.extend(weight.id for bundle in gather._bundles for weight in bundle.weights)
        start(gather)

    with mock.patch.object(transfer.Gather, "start", recording):
        yield seen


class Held(contextlib.ExitStack):
    """Counts the gathered elements that are really in memory, whoever holds them, at each module and each gather."""

    def __init__(self, model):
        super().__init__()
        self.model, self.peak, self._storages = model, 0, weakref.WeakSet()

    def __enter__(self):
        take = Buffers.take

        def recording(*args):
            room = take(*args)
            self._storages.update(rows.untyped_storage() for rows in room.rows)
            self.now()
            return room

        def look(_, __, output):
            self.now()
            if isinstance(output, torch.Tensor) and output.requires_grad:
                output.register_hook(lambda grad: (self.now(), grad)[1])

        self.enter_context(mock.patch.object(Buffers, "take", recording))
        for module in self.model.modules():
            self.enter_context(module.register_forward_hook(look))
        return self

    def now(self):
        if (elements := self._count()) > self.peak:
            time.sleep(0.02)  # gloo's worker lets go of its last buffer in its own time.
            self.peak = max(self.peak, elements := self._count())
        return elements

    def _count(self):
        with torch._C.DisableTorchFunctionSubclass():
            self._storages.update(param.untyped_storage() for param in self.model.parameters() if param.numel())
        return sum(storage.nbytes() for storage in self._storages) // 4


class MemoryPeak:
    """The most that the host's memory rises by in the block. Pages of files, which can be dropped, do not count."""

    def __enter__(self):
        self._start, self._done, self.bytes = self._now(), threading.Event(), 0
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self.bytes = max(self.bytes, self._now() - self._start)

    def _watch(self):
        while not self._done.wait(0.002):
            self.bytes = max(self.bytes, self._now() - self._start)

    def _now(self):
        with open("/proc/self/status") as status:
            return 1024 * next(int(line.split()[1]) for line in status if line.startswith("RssAnon"))


def await_file(path):
    """Wait for another rank without a collective. The test's time limit bounds it."""
    while not path.exists():
        time.sleep(0.02)
