"""Training steps in a real job's proportions, against stock ZeRO-3, its leaf modules, FSDP2, ZeRO-2 and DDP.

The model is a Llama of 32 layers that is scaled down in width. The settings are Trainer's "auto" values for that width,
and but for the job `fits`, an eighth of the model may be gathered at once, as DeepSpeed's default allows for 8B.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import deepspeed
import peft
import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

from benchmarks.floor import BareGathers
from benchmarks.jobs import Bench
from benchmarks.measure import compute_device
from ds_peft_patch.wrapping import replaced

Step = Callable[[], Tensor]
_IMAGE, _VISION_START, _VISION_END, _VIDEO, _FIRST_WORD = 3, 4, 5, 6, 8


class Runner(NamedTuple):
    start: Callable[[], Step]
    with_plugin: bool = False


class Race(NamedTuple):
    name: str
    runners: dict[str, Runner]  # the plugin first
    share: float | None = None  # of the model that fits into the budget, if the plot shows this race


@dataclasses.dataclass
class Workload:
    bench: Bench
    kind: str = "llama"
    targets: str | list[str] | None = "all-linear"  # None trains every weight
    checkpointing: bool = False
    tokens: int = 32
    default_settings: bool = False
    lockstep: str = "auto"
    share: float = 1 / 8

    def model(self) -> Any:
        torch.manual_seed(0)
        model = self._bare_model().to(compute_device(), self.bench.dtype)
        if self.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if self.targets:
            adapter = peft.LoraConfig(r=self.bench.lora_rank, target_modules=self.targets, init_lora_weights=False)
            model = peft.get_peft_model(model, adapter, autocast_adapter_dtype=False)
        return model.train()

    def batch(self) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(dist.get_rank())
        ids = torch.randint(_FIRST_WORD, 8 * self.bench.width, (1, self.tokens), generator=generator)
        return dict.fromkeys(["input_ids", "labels"], ids.to(compute_device()))

    def engine(self, model: nn.Module) -> Any:
        width, budget = self.bench.width, int(self.share * sum(param.numel() for param in model.parameters()))
        settings = {
            "stage3_param_persistence_threshold": 10 * width,
            "stage3_prefetch_bucket_size": int(0.9 * width**2),
            "stage3_max_live_parameters": budget,
            "stage3_max_reuse_distance": budget,
        }
        config = self.bench.config(reduce_bucket_size=16 * width**2, **({} if self.default_settings else settings))
        with mock.patch.dict(os.environ, DS_PEFT_PATCH_LOCKSTEP=self.lockstep):
            return deepspeed.initialize(model=model, optimizer=_sgd(model), config=config | {"gradient_clipping": 0})[0]

    def zero3(self, *, leaves: bool = False, batch: dict[str, Tensor] | None = None) -> Step:
        model, inputs = self.model(), batch or self.batch()
        if leaves:
            deepspeed.utils.set_z3_leaf_modules(model, [type(_blocks(model)[0])])
            model.enable_input_require_grads()  # Otherwise the first leaf crashes in backward.
        return _engine_step(self.engine(model), inputs, contextlib.nullcontext)

    def zero2(self) -> Step:
        model, zero = self.model(), {"stage": 2, "reduce_bucket_size": 16 * self.bench.width**2}
        config = self.bench.config() | {"zero_optimization": zero, "gradient_clipping": 0}
        engine = deepspeed.initialize(model=model, optimizer=_sgd(model), config=config)[0]
        return _engine_step(engine, self.batch(), _torch_linear)

    def ddp(self) -> Step:
        return self._plain_step(nn.parallel.DistributedDataParallel(self.model()))

    def fsdp2(self) -> Step:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(compute_device().type, (dist.get_world_size(),))
        for part in [*_blocks(model := self.model()), model]:
            fully_shard(part, mesh=mesh)
        return self._plain_step(model)

    def floor(self) -> Step:
        """Of the blocks that the budget has room for, two are in use and on their way, and the others are kept."""
        blocks = _blocks(model := self.model())
        moving = list(blocks)[max(int(self.share * len(blocks)) - 2, 0) :] if dist.get_world_size() > 1 else []
        gathers = BareGathers(moving) if moving else None
        step = self._plain_step(nn.parallel.DistributedDataParallel(model))

        def with_gathers() -> Tensor:
            loss = step()
            if gathers:
                gathers.land()
            return loss

        return with_gathers

    def race(self, name: str) -> Race:
        runners = {"plugin": Runner(self.zero3, with_plugin=True), "stock": Runner(self.zero3)}
        runners["leaf modules"] = Runner(functools.partial(self.zero3, leaves=True))
        # With every weight trained, DDP moves twice the gradients that ZeRO-3 must, and is no floor.
        floor = {"floor": Runner(self.floor)} if self.targets and not self.default_settings else {}
        return Race(name, runners | {"FSDP2": Runner(self.fsdp2)} | floor)

    def _plain_step(self, model: nn.Module) -> Step:
        optimizer, inputs = _sgd(model), self.batch()

        def step() -> Tensor:
            with _torch_linear():
                (loss := model(**inputs).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    def _bare_model(self) -> Any:
        width, layers = self.bench.width, self.bench.layers
        text = {"vocab_size": 8 * width, "hidden_size": width, "intermediate_size": 7 * width // 2}
        text |= {"num_hidden_layers": layers, "num_attention_heads": width // 64, "num_key_value_heads": width // 64}
        text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
        if self.kind != "qwen2_vl":
            return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(self.kind, **text))
        rope = {"rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]}}
        config = transformers.Qwen2VLConfig(
            **({**text, **rope} if transformers.__version__.startswith("4.") else {"text_config": {**text, **rope}}),
            vision_config={"depth": layers, "embed_dim": width // 2, "hidden_size": width, "num_heads": 2},
            image_token_id=_IMAGE,
            video_token_id=_VIDEO,
            vision_start_token_id=_VISION_START,
            vision_end_token_id=_VISION_END,
        )
        return transformers.Qwen2VLForConditionalGeneration(config)


def _engine_step(engine: Any, inputs: dict[str, Tensor], context: Callable[[], Any]) -> Step:
    def step() -> Tensor:
        with context():
            engine.backward(loss := engine(**inputs).loss)
        engine.step()
        return loss.detach()

    return step


def _sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=1e-3)


def _blocks(model: nn.Module) -> nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def _torch_linear() -> contextlib.AbstractContextManager[None]:
    """DeepSpeed replaces it for the whole process by a slower one, which FSDP2's users would not have."""
    return replaced(nn.functional, "linear", torch._C._nn.linear)


def lora(bench: Bench) -> Iterator[Race]:
    yield Workload(bench).race("LoRA on all linear layers")


def fits(bench: Bench) -> Iterator[Race]:
    """ZeRO-2 and DDP hold the whole model whatever the budget."""
    for share in (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1, 5 / 4):
        workload = Workload(bench, share=share)
        runners = {"plugin": Runner(workload.zero3, with_plugin=True), "stock": Runner(workload.zero3)}
        peers = {"FSDP2": workload.fsdp2, "ZeRO-2": workload.zero2, "DDP": workload.ddp}
        yield Race(f"{share:.0%} fits", runners | {name: Runner(start) for name, start in peers.items()}, share=share)


def variants(bench: Bench) -> Iterator[Race]:
    yield Workload(bench, "mistral", checkpointing=True).race("with checkpointing, not in the registry")
    yield Workload(bench, targets=["q_proj", "k_proj", "v_proj", "o_proj"]).race("LoRA on attention only")
    yield Workload(bench, targets=None).race("full fine-tuning")
    yield Workload(bench, tokens=512).race("512 tokens")
    yield Workload(bench, default_settings=True).race("DeepSpeed's default settings")


def generate(bench: Bench) -> Iterator[Race]:
    def start() -> Step:
        workload = Workload(bench)
        engine, ids = workload.engine(workload.model().eval()), workload.batch()["input_ids"]
        options = {"min_new_tokens": 4, "max_new_tokens": 4, "use_cache": True, "do_sample": False}
        return lambda: engine.module.generate(input_ids=ids, synced_gpus=True, **options)

    yield Race("generate 4 tokens", {"plugin": Runner(start, with_plugin=True), "stock": Runner(start)})


def lockstep(bench: Bench) -> Iterator[Race]:
    yield Workload(bench, lockstep="0").race("with lockstep off")


def media(bench: Bench) -> Iterator[Race]:
    """The usual workaround gives the other ranks the smallest image, at the end of the text and out of the loss."""
    workload = Workload(bench, "qwen2_vl", ["q_proj", "k_proj", "v_proj", "o_proj", "qkv", "fc1", "fc2"])

    def start(dummy_side: int) -> Step:
        batch, side = workload.batch(), dummy_side if dist.get_rank() else 8
        if side:
            image = batch["input_ids"].new_tensor([[_VISION_START, *[_IMAGE] * (side**2 // 4), _VISION_END]])
            text, labels = batch["input_ids"], torch.full_like(image, -100)
            order = slice(None, None, 1 if dist.get_rank() else -1)
            batch = {"input_ids": torch.cat([text, image][order], 1), "labels": torch.cat([text, labels][order], 1)}
            batch["pixel_values"] = torch.ones(side**2, 2 * 3 * 14**2, dtype=bench.dtype, device=compute_device())
            batch["image_grid_thw"] = image.new_tensor([[1, side, side]])
        if not transformers.__version__.startswith("4."):
            batch["mm_token_type_ids"] = (batch["input_ids"] == _IMAGE).int()
        return workload.zero3(batch=batch)

    runners = {"plugin": Runner(lambda: start(0), with_plugin=True), "stock": Runner(lambda: start(2))}
    runners["plugin, dummy images"] = Runner(lambda: start(2), with_plugin=True)
    yield Race("Qwen2-VL, images on one rank; stock has dummy images", runners)
