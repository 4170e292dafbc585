"""Every patch: where its code is, and what it needs. Importing this imports none of that code."""

from __future__ import annotations

from typing import Any

from ds_peft_patch.patching import Patch, patcher

TRIGGERS = Patch(patcher, "the start with ZeRO-3", standalone=True, listed=False)
CONFIG_TRIGGER = Patch(patcher, "the start with a ZeRO-3 config", standalone=True, listed=False)
CORE = Patch(patcher, "the core", {"deepspeed": ".core"}, needs=(TRIGGERS,), listed=False)
# Integrations in which a rank needs at most the others' shards.
_LOCAL = {"torch_compile", "diffusers_ema", "safetensors_save", "peft_state_dict", "peft_save", "model_save"}


def _core(name: str, **options: Any) -> Patch:
    """A part of the core. It can be left out by name, but if it fails, all of the core does."""
    return Patch(patcher, name, CORE.sources, part_of=CORE, on_all_ranks=name != "serve_peers", **options)


def _integration(name: str, sources: dict[str, str], needs: Patch = CORE, **options: Any) -> Patch:
    """It needs the core or a part of it, and nothing needs it."""
    sources = {module: f".integrations.{source}" for module, source in sources.items()}
    return Patch(patcher, name, sources, needs=(needs,), on_all_ranks=name not in _LOCAL, **options)


def _peft(name: str, source: str, **options: Any) -> Patch:
    return _integration(name, {"peft": f"peft.{source}"}, libraries=("peft",), **options)


def _fix(name: str, **options: Any) -> Patch:
    return Patch(patcher, name, {"deepspeed": f".fixes.{name}"}, needs=(CORE,), **options)


SERVE_PEERS = _core("serve_peers", needs_peers=True)
ENGINE_TRACKING = _core("engine_tracking")
ENGINELESS_FORWARD = _core("engineless_forward", needs=(ENGINE_TRACKING,))
GRADIENTS = _core("gradients", needs=(ENGINE_TRACKING,))
LOCKSTEP = _core("lockstep", needs=(GRADIENTS,), needs_peers=True)
BLOCK_FETCH = _core("block_fetch", needs=(ENGINE_TRACKING,), needs_peers=True)
REQUIRES_GRAD = _core("requires_grad")
OPTIMIZER_SHAPES = _core("optimizer_shapes")
GATHER_CONTEXT = _core("gather_context")
DTYPE_CAST = _core("dtype_cast", needs=(ENGINE_TRACKING,))
TRUE_WEIGHTS = _core("true_weights", needs=(ENGINE_TRACKING,), needs_peers=True)
LOAD_STATE_DICT = _core("load_state_dict", needs=(TRUE_WEIGHTS,))
CHECKPOINTS = _core("checkpoints", needs=(ENGINE_TRACKING,), needs_peers=True)
DEEPCOPY = _core("deepcopy")

EMBEDDING_FORWARD = _integration("embedding_forward", {"torch": "embedding"})
EMBEDDING_FROM_PRETRAINED = _integration("embedding_from_pretrained", {"torch": "embedding"})
TORCH_COMPILE = _integration("torch_compile", {"torch._dynamo": "torch_compile"})
SAFETENSORS_SAVE = _integration("safetensors_save", {"safetensors.torch": "safetensors"}, TRUE_WEIGHTS)

PEFT_CREATE = _peft("peft_create", "create")
PEFT_MERGE = _peft("peft_merge", "merge")
PEFT_EDIT = _peft("peft_edit", "edit")
PEFT_STATE_DICT = _peft("peft_state_dict", "state", needs_peers=True)
PEFT_SAVE = _peft("peft_save", "state", needs_peers=True)

_MODELS, _TRAINER = "transformers.modeling_utils", "transformers.trainer"
_DIFFUSERS = "diffusers.models.modeling_utils"
MODEL_SAVE = _integration("model_save", {_MODELS: "transformers.saving", _DIFFUSERS: "diffusers"}, needs_peers=True)
GENERATE = _integration("generate", {"transformers.generation.utils": "transformers.generation"}, ENGINELESS_FORWARD)
FROM_PRETRAINED = _integration("from_pretrained", {_MODELS: "transformers.loading"})
FOUR_BIT_LOAD = _integration("four_bit_load", {_MODELS: "transformers.four_bit"}, ENGINELESS_FORWARD, needs_peers=True)
LOAD_ADAPTER = _integration("load_adapter", {"transformers.integrations.peft": "transformers.loading"})
TRAINER_EVALUATE = _integration("trainer_evaluate", {_TRAINER: "transformers.trainer"}, ENGINE_TRACKING)
TRAINER_SAVE = _integration("trainer_save", {_TRAINER: "transformers.trainer"}, libraries=("peft",), needs_peers=True)
# A run that began under ZeRO-3 may go on without it.
_RESUMING = {_TRAINER: ".integrations.transformers.checkpoints"}
TRAINER_CHECKPOINTS = Patch(patcher, "trainer_checkpoints", _RESUMING, standalone=True, on_all_ranks=True)
DIFFUSERS_LOAD = _integration("diffusers_load", {_DIFFUSERS: "diffusers"}, LOAD_STATE_DICT)
EASYANIMATE = _integration("easyanimate", {"torch": "easyanimate"}, TRUE_WEIGHTS)
DIFFUSERS_EMA = _integration("diffusers_ema", dict.fromkeys([_DIFFUSERS, "diffusers.training_utils"], "diffusers"))

GATHER_WAIT = _fix("gather_wait", on_all_ranks=True)
LINEAR_BIAS = _fix("linear_bias")
WRAPPER_HOOKS = _fix("wrapper_hooks")
TENSOR_VALUES = _fix("tensor_values")
INIT_DTYPE = _fix("init_dtype")
LIST_ARGUMENTS = _fix("list_arguments")
# DeepSpeed looks for a launcher before it reads its config.
_LAUNCHING = dict.fromkeys(["deepspeed", "transformers.training_args", "accelerate"], ".fixes.single_rank")
SINGLE_RANK = Patch(patcher, "single_rank", _LAUNCHING, standalone=True)

# A name from an earlier release, whose work true_weights now does.
Patch(patcher, "num_parameters", needs=(TRUE_WEIGHTS,))
