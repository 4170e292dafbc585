"""Each private upstream name that the plugin relies on. After an upgrade, look here first."""

import functools
import importlib
import inspect

import deepspeed
import pytest
import tiny
import torch

import ds_peft_patch

pytestmark = pytest.mark.versions
ZERO = "deepspeed.runtime.zero"
# "module:dotted.name", and the file of ours that uses it
NAMES = {
    "torch:_C._current_graph_task_id": "weights/gather.py",
    "torch:_C._autograd._push_saved_tensors_default_hooks": "runner/backward.py",
    "torch:_C._storage_address": "runner/backward.py",
    "torch:_C._storage_Use_Count": "weights/buffers.py",
    "torch:autograd.Variable._execution_engine.queue_callback": "runner/backward.py",
    "torch:_C._autograd._saved_tensors_hooks_is_enabled": "runner/backward.py",
    "torch:UntypedStorage._cdata": "weights/param.py",
    "torch:Tensor._version": "runner/backward.py",
    "torch:nn.Module._call_impl": "runner/forward.py",
    "torch:library._scoped_library": "tensors/rebinding.py",
    "torch:ops.aten._has_compatible_shallow_copy_type": "tensors/rebinding.py",
    "torch.utils._python_dispatch:TorchDispatchMode": "weights/gather.py",
    "torch.utils._pytree:tree_map": "weights/gather.py",
    "torch.distributed:distributed_c10d._get_default_store": "ranks/rendezvous.py",
    "torch.distributed:distributed_c10d._world.pg_group_ranks": "ranks/counter.py",
    "torch.distributed:distributed_c10d._new_group_with_tag": "ranks/collectives.py",
    "torch.distributed:ProcessGroupGloo._get_sequence_number_for_group": "ranks/counter.py",
    "torch.distributed:ProcessGroup._allgather_base": "weights/transfer.py",
    "deepspeed.comm.torch:build_shm_op": "ds_peft_patch_launcher",
    f"{ZERO}.partition_parameters:Init._convert_to_deepspeed_param": "weights/param.py",
    f"{ZERO}.partition_parameters:Init.param_id": "engine/lifecycle.py",
    f"{ZERO}.partition_parameters:top_level_context": "weights/construction.py",
    f"{ZERO}.partition_parameters:Init.patch_init_and_builtins": "weights/construction.py",
    f"{ZERO}.partition_parameters:Init.unpatch_init_and_builtins": "weights/construction.py",
    f"{ZERO}.partition_parameters:Init._convert_to_zero_parameters": "weights/construction.py",
    f"{ZERO}.parameter_offload:_init_external_params": "engine/hooks.py",
    f"{ZERO}.parameter_offload:_inject_parameters": "engine/hooks.py",
    f"{ZERO}.parameter_offload:ZeROOrderedDict": "engine/hooks.py",
    f"{ZERO}.parameter_offload:FWD_MODULE_STACK": "engine/failures.py",
    f"{ZERO}.partitioned_param_coordinator:PartitionedParameterCoordinator._invalidate_trace": "engine/hooks.py",
    **{
        f"peft.tuners.tuners_utils:BaseTuner.{method}": "patches/peft.py"
        for method in ("_create_and_replace", "_pre_injection_hook", "_prepare_model", "_cast_adapter_dtype")
    },
    "peft.tuners.tuners_utils:BaseTuner._check_target_module_exists": "adapters/create.py",
    "peft.tuners.tuners_utils:check_adapters_to_merge": "adapters/merge.py",
    "transformers.modeling_utils:PreTrainedModel._hf_peft_config_loaded": "libraries/transformers.py",
    "transformers.modeling_utils:PreTrainedModel._no_split_modules": "runner/forward.py",
    "diffusers:ModelMixin._keep_in_fp32_modules": "libraries/diffusers.py",
}
if not tiny.older(deepspeed, "0.20"):  # Their absence is taken for an older release.
    NAMES["deepspeed:DeepSpeedEngine._backward_post_hook"] = "engine/gradients.py"
    NAMES[f"{ZERO}.stage3:DeepSpeedZeroOptimizer_Stage3._fill_missing_grad_partitions"] = "engine/gradients.py"
if not tiny.OLD_STACK:
    NAMES |= {
        "peft.utils.save_and_load:_filter_state_dict_for_adapter_name": "adapters/state.py",
        "peft.tuners.trainable_tokens.layer:TrainableTokensLayer._collect_token_weights": "patches/peft.py",
        "transformers.modeling_utils:revert_weight_conversion": "cli/layouts.py",
    }


@pytest.mark.parametrize("name", NAMES)
def test_name_exists(name):
    module, path = name.split(":")
    try:
        functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        pytest.fail(f"{name} has moved, and {NAMES[name]} relies on it: {error}")


def test_every_patch_finds_its_target():
    assert not {name: status.reason for name, status in ds_peft_patch.status().items() if status.state == "failed"}


@pytest.mark.zero3(world_size=2)
def test_attributes_of_live_objects(job):
    _, model, engine = job.trained()
    param, optimizer = next(p for p in model.parameters() if p.requires_grad), engine.optimizer
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    coordinator = optimizer.parameter_offload.param_coordinator
    expected = [
        (param, "ds_id ds_shape ds_numel ds_numel_aligned ds_status ds_tensor ds_process_group ds_active_sub_modules"),
        (param, "ds_secondary_tensor is_external_param all_gather_coalesced convert_to_zero_parameters _z3_optimizer"),
        (param.ds_tensor, "ds_numel final_location"),
        (type(param.ds_status), "AVAILABLE NOT_AVAILABLE INFLIGHT"),
        (optimizer, "fp16_groups grad_position get_param_id micro_step_id grad_partitions_flat_buffer _grad_acc_hooks"),
        (optimizer, "reduce_and_partition_stream"),
        (param._zero_patch.init, "local_device"),
        (optimizer, "reduce_bucket_size offload_optimizer reduce_independent_p_g_buckets_and_remove_grads"),
        (optimizer, "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"),
        (optimizer.parameter_offload, "module param_coordinator forward_hooks backward_hooks"),
        (optimizer.parameter_offload, "_max_available_parameters_in_numel _max_reuse_distance_in_numel"),
        (coordinator, "_PartitionedParameterCoordinator__prefetch_bucket_sz"),
        (coordinator, "_PartitionedParameterCoordinator__max_reuse_dist_in_numel"),
        (engine, "param_names dp_world_size sequence_parallel_size has_moe_layers"),
        (model, "ds_inflight_param_registry pre_bwd_fn post_bwd_fn _external_params"),
        (model._parameters, "_in_forward"),
        (layer, "lora_A lora_embedding_A scaling use_dora lora_bias merged_adapters fan_in_fan_out"),
    ]
    moved = [f"{type(owner).__name__}.{n}" for owner, names in expected for n in names.split() if not hasattr(owner, n)]
    assert not moved
    assert "self" in inspect.getclosurevars(param.convert_to_zero_parameters).nonlocals, (
        "weights/param.py finds Init there"
    )
    count = torch.distributed.group.WORLD._get_backend(torch.device(tiny.device()))._get_sequence_number_for_group
    before = count()
    torch.distributed.all_reduce(tiny.noise(1))
    assert count() == before + 1, "ranks/counter.py takes this for a count of collectives"
