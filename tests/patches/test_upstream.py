"""Each private upstream name that the plugin relies on. After an upgrade, look here first."""

import functools
import importlib
import inspect
import re
from pathlib import Path

import deepspeed
import pytest
import tiny
import torch

import ds_peft_patch

pytestmark = pytest.mark.versions
ZERO = "deepspeed.runtime.zero"
SOURCE = "\n".join(path.read_text() for path in Path(ds_peft_patch.__file__).parents[1].glob("ds_peft_patch*/**/*.py"))
# By module, dotted names. The targets of patches are not here, as status() checks those. Nor are the names that the
# source spells out from `torch.` on, which are read from there.
NAMES = {
    "torch": """UntypedStorage._cdata Tensor._version Tensor._make_subclass nn.Module._call_impl
        Tensor._make_wrapper_subclass _C._autograd._push_saved_tensors_default_hooks""",
    "torch.utils._pytree": "tree_leaves",
    "torch.distributed": """distributed_c10d._get_default_store distributed_c10d._world.pg_group_ranks
        ProcessGroupGloo._get_sequence_number_for_group ProcessGroup._allgather_base ProcessGroup._get_backend
        ProcessGroup._device_types""",
    "deepspeed.runtime.engine": """DeepSpeedEngine._load_checkpoint DeepSpeedEngine._get_all_ckpt_names
        DeepSpeedEngine._get_zero_frozen_param_attributes""",
    "deepspeed.comm.torch": "build_shm_op",
    f"{ZERO}.partition_parameters": """Init._convert_to_deepspeed_param Init._convert_to_zero_parameters Init.param_id
        top_level_context Init.patch_init_and_builtins Init.unpatch_init_and_builtins""",
    f"{ZERO}.parameter_offload": "_init_external_params _inject_parameters ZeROOrderedDict FWD_MODULE_STACK",
    f"{ZERO}.partitioned_param_coordinator": "PartitionedParameterCoordinator._invalidate_trace",
    "peft.tuners.tuners_utils": "BaseTuner._check_target_module_exists check_adapters_to_merge onload_layer",
    "transformers.modeling_utils": "PreTrainedModel._hf_peft_config_loaded PreTrainedModel._no_split_modules",
    "transformers.integrations.deepspeed": "_hf_deepspeed_config_weak_ref",
    "huggingface_hub.serialization._base": "parse_size_to_int",
    "diffusers": "ModelMixin._keep_in_fp32_modules",
}
if not tiny.older(deepspeed, "0.20"):  # Their absence is taken for an older release.
    NAMES["deepspeed"] = "DeepSpeedEngine._backward_post_hook DeepSpeedEngine._backward_prologue"
if not tiny.OLD_STACK:
    NAMES["peft.utils.save_and_load"] = "_filter_state_dict_for_adapter_name"
    NAMES["peft.tuners.trainable_tokens.layer"] = "TrainableTokensLayer._collect_token_weights"
    NAMES["transformers.modeling_utils"] += " revert_weight_conversion"
LISTED = [(module, path) for module, paths in NAMES.items() for path in paths.split()]
SPELLED_OUT = {("torch", path) for path in re.findall(r"(?<![\w\".])torch\.((?:\w+\.)*_[^_\W]\w*(?:\.\w+)*)", SOURCE)}


def test_each_listed_name_is_used():
    words = [path.rpartition(".")[2] for _, path in LISTED]
    assert not [word for word in words if word.removeprefix("_push") not in SOURCE]


def test_each_name_exists():
    moved = []
    for module, path in [*LISTED, *sorted(SPELLED_OUT)]:
        try:
            functools.reduce(getattr, path.split("."), importlib.import_module(module))
        except (ImportError, AttributeError):
            moved.append(f"{module}:{path}")
    assert len(SPELLED_OUT) > 15
    assert not moved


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
        (optimizer, "reduce_and_partition_stream _leaf_module_hooks averaged_gradients sub_group_to_group_id"),
        (optimizer, "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition optimizer_swapper swap_optimizer"),
        (optimizer, "_get_trainable_parameter_groups _create_fp16_partitions_with_defragmentation set_grad_positions"),
        (optimizer, "_setup_for_real_optimizer" + " _offload_boundary_param_ids" * (not tiny.older(deepspeed, "0.20"))),
        (param._zero_patch.init, "local_device"),
        (optimizer, "reduce_bucket_size offload_optimizer reduce_independent_p_g_buckets_and_remove_grads"),
        (optimizer, "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"),
        (optimizer.parameter_offload, "module param_coordinator forward_hooks backward_hooks"),
        (optimizer.parameter_offload, "_max_available_parameters_in_numel _max_reuse_distance_in_numel"),
        (optimizer.parameter_offload, "_DeepSpeedZeRoOffload__allgather_stream _prefetch_bucket_sz"),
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
        "weights/shards.py finds Init there"
    )
    count = torch.distributed.group.WORLD._get_backend(torch.device(tiny.device()))._get_sequence_number_for_group
    before = count()
    torch.distributed.all_reduce(tiny.noise(1))
    assert count() == before + 1, "ranks/counter.py takes this for a count of collectives"
