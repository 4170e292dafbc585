"""Patches of PEFT. Tuners are patched by family, so one that PEFT adds later is covered too."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from ds_peft_patch import adapters, saving, zero
from ds_peft_patch.patches.common import Original, with_true_shapes
from ds_peft_patch.patching import bind, installer, patch, replaced, wrapped


def _family(name: str, base: str, wrappers: dict[str, Original]) -> None:
    """Wrap these methods in `base` and all its subclasses, including those that are imported or defined later."""

    @installer(name, "peft")
    def install(peft: Any) -> Iterator[None]:
        root = getattr(peft.tuners.tuners_utils, base)
        seen: set[type] = set()
        with ExitStack() as stack:

            def cover(cls: Any) -> None:
                if cls not in seen:
                    seen.add(cls)
                    for method in wrappers.keys() & vars(cls).keys():
                        stack.enter_context(wrapped(cls, method, wrappers[method]))
                for subclass in cls.__subclasses__():
                    cover(subclass)

            def inject(original: Original, *args: Any, **kwargs: Any) -> Any:
                cover(root)
                try:
                    return original(*args, **kwargs)
                finally:
                    cover(root)

            cover(root)
            stack.enter_context(wrapped(peft.tuners.tuners_utils.BaseTuner, "inject_adapter", inject))
            yield


def _merge_layer(original: Original, layer: Any, *args: Any, **kwargs: Any) -> None:
    """PEFT adds an empty delta to an empty weight, raises nothing, and returns the untrained model."""
    arguments = bind(original, (layer, *args), kwargs) if args else kwargs
    names, safe = arguments.get("adapter_names"), arguments.get("safe_merge", False)
    adapters.merge.merge_layer(layer, names, safe, lambda: original(layer, *args, **kwargs))


def _unmerge_layer(original: Original, layer: Any, *args: Any, **kwargs: Any) -> None:
    adapters.merge.unmerge_layer(layer, lambda: original(layer, *args, **kwargs))


def _merge_model(original: Original, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = bind(original, (tuner, *args), kwargs)
    with adapters.merge.job(tuner.model, "merging", arguments.get("adapter_names"), arguments.get("safe_merge", False)):
        model = original(tuner, *args, **kwargs)
    adapters.merge.correct_tying(model)
    return model


def _unmerge_model(original: Original, tuner: Any) -> Any:
    with adapters.merge.job(tuner.model, "unmerging"):
        return original(tuner)


_family("peft_merge", "BaseTunerLayer", {"merge": _merge_layer, "unmerge": _unmerge_layer})
_family(
    "peft_merge",
    "BaseTuner",
    {"merge_and_unload": _merge_model, "merge_adapter": _merge_model, "unmerge_adapter": _unmerge_model},
)


def _wrap_target(original: Original, tuner: Any, config: Any, name: str, target: Any, *args: Any, **kwargs: Any) -> Any:
    with adapters.create.around_target(config, target):
        return original(tuner, config, name, target, *args, **kwargs)


def _size_shared_weights(original: Original, tuner: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """VeRA and its kin size their shared matrices by the shapes of all targets. FRoD decomposes their values."""
    if not zero.shards.has_partitioned(model):
        return original(tuner, model, *args, **kwargs)
    with zero.reads.on_demand(model, "creating an adapter"):
        return original(tuner, model, *args, **kwargs)


def _check_targets(original: Original, tuner: Any, config: Any, model: Any) -> None:
    adapters.create.check_targets(tuner, model, config)
    original(tuner, config, model)


def _combine(original: Original, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    with adapters.create.around_sources(tuner, bind(original, (tuner, *args), kwargs)["adapters"]):
        return original(tuner, *args, **kwargs)


def _upcast(original: Original, tuner: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    with adapters.create.upcasting(tuner, adapter_name):
        original(tuner, adapter_name, *args, **kwargs)


_family(
    "peft_create",
    "BaseTuner",
    {
        "_prepare_model": _check_targets,
        "_create_and_replace": _wrap_target,
        "_pre_injection_hook": _size_shared_weights,
        "add_weighted_adapter": _combine,
        "_cast_adapter_dtype": _upcast,
    },
)


def _build_whole(original: Original, owner: Any, *args: Any, **kwargs: Any) -> Any:
    """Inside zero.Init, PEFT would zero a placeholder and leave LoRA's B random."""
    existing = owner if "_modules" in vars(owner) else args[0] if args else kwargs["model"]
    with zero.construction.deferred(existing, owner):
        return original(owner, *args, **kwargs)


for _target in ("PeftModel.__init__", "PeftModel.add_adapter", "tuners.tuners_utils.BaseTuner.inject_adapter"):
    patch("peft_create", "peft", _target)(_build_whole)


@patch("peft_create", "peft", "utils.integrations.gather_params_ctx", needs=("modifier_rank",), aliases=True)
def gather_by_parameter(original: Original, param: Any, modifier_rank: int | None = 0, fwd_module: Any = None) -> Any:
    """PEFT gathers only while transformers' global ZeRO-3 config is live, which plain zero.Init does not set."""
    params = list(param) if isinstance(param, Iterator) else param
    if not zero.shards.partitioned_in(params):
        return original(params, modifier_rank, fwd_module)
    return zero.contexts.gathered_parameters(params, modifier_rank, fwd_module)


@patch("peft_create", "peft.tuners.trainable_tokens.layer", "TrainableTokensLayer.update_layer")
def copy_token_rows(original: Original, layer: Any, *args: Any, **kwargs: Any) -> None:
    """PEFT's own route for ZeRO-3 demands CUDA, and is taken by the global config."""
    params = zero.shards.partitioned_in(layer.get_base_layer())
    if not params:
        return original(layer, *args, **kwargs)
    with (
        zero.reads.held(params, "creating trainable tokens"),
        replaced(layer, "_collect_token_weights", lambda weight, rows, *_: weight[rows].clone()),
    ):
        return original(layer, *args, **kwargs)


def _rewrite_adapter(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """These write into the adapter's tensors directly."""
    with adapters.create.rewriting(model, original.__name__):
        return original(model, *args, **kwargs)


def _project_in_forward(original: Original, module: Any, *args: Any, **kwargs: Any) -> Any:
    """CPT and constrained OFT project their weights as they run, and DeepSpeed drops that with the gathered copy."""
    with adapters.create.projecting(module):
        return original(module, *args, **kwargs)


patch("peft_edit", "peft.utils.hotswap", "hotswap_adapter_from_state_dict", aliases=True)(_rewrite_adapter)
patch("peft_edit", "peft.tuners.cartridge.model", "CartridgeEncoder.load_prompt_embeddings")(_rewrite_adapter)
patch("peft_edit", "peft.tuners.cpt.model", "CPTEmbedding.forward")(_project_in_forward)
_family(
    "peft_edit", "BaseTuner", dict.fromkeys(["update_and_allocate", "resize_modules_by_rank_pattern"], _rewrite_adapter)
)


@installer("peft_edit", "peft")
def rewrite_where_present(peft: Any) -> Iterator[None]:
    """Targets that not every supported version has."""
    oft = peft.tuners.oft.layer
    targets = [(getattr(oft, name, None), "forward", _project_in_forward) for name in ("Linear", "Conv2d", "Embedding")]
    with ExitStack() as stack:
        for owner, method, wrapper in [*targets, (peft.PrefixEncoder, "load_prompt_embeddings", _rewrite_adapter)]:
            if hasattr(owner, method):
                stack.enter_context(wrapped(owner, method, wrapper))
        yield


@patch("peft_state_dict", "peft", "get_peft_model_state_dict", needs=("state_dict", "adapter_name"), aliases=True)
def whole_adapter(original: Original, *args: Any, **kwargs: Any) -> Any:
    """PEFT picks its entries from `state_dict()`, where they are empty."""
    arguments = bind(original, args, kwargs)
    model = arguments["model"]
    if arguments.get("unwrap_compiled"):
        model = getattr(model, "_orig_mod", model)
    if not zero.shards.has_partitioned(model):
        return original(*args, **kwargs)
    return adapters.state.adapter_state(
        model,
        arguments["adapter_name"],
        arguments["state_dict"],
        lambda state: original(**{**arguments, "state_dict": state}),
    )


# With `ignore_mismatched_sizes`, every tensor would differ from its placeholder and be dropped.
patch("peft_state_dict", "peft", "set_peft_model_state_dict", aliases=True)(with_true_shapes)


@patch("peft_save", "peft", "PeftModel.save_pretrained", needs=("save_directory", "is_main_process"))
def save_adapter(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    arguments = bind(original, (model, *args), kwargs)
    if not zero.shards.has_partitioned(model) or saving.staging.is_file(arguments["save_directory"]):
        return original(model, *args, **kwargs)
    names = arguments.get("selected_adapters") or model.peft_config
    return saving.staging.save_folder(
        adapters.state.needed(model, names, arguments.get("state_dict")),
        arguments["save_directory"],
        lambda folder: original(**{**arguments, "save_directory": folder}),
        arguments["is_main_process"],
    )
