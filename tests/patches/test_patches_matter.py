"""For each patch, a job that passes with it, and fails without it in the way that the patch is there to prevent."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

import deepspeed
import pytest
import tiny
from architectures import test_architectures
from checkpoints import test_engine_resume
from harness import Job
from integrations import test_large_models, test_merge, test_pretrained, test_trainer, test_tuners
from saving import test_saving
from step import (
    test_budget,
    test_changes,
    test_embedding,
    test_engineless,
    test_gradients,
    test_launchers,
    test_lockstep,
    test_updates,
)
from weights import test_gathered, test_loading
from weights.tensor import test_autograd, test_reads, test_writes

import ds_peft_patch
import ds_peft_patch_launcher as launcher
from pytest_ds_peft_patch.plugin import default_config


class Witness(NamedTuple):
    test: Callable
    arguments: list
    symptom: str  # a pattern for the ranks' tracebacks, or for their stacks if they hang


DIFFERENT, WHOLE, MOVED = "Tensor-likes are not", "no longer partitioned", "assert not moved"
WITNESSES = {
    "embedding_forward": Witness(test_embedding.test_few_ids_move_rows_and_many_move_the_table, [], MOVED),
    "embedding_from_pretrained": Witness(test_embedding.test_from_pretrained, [False, True], "shares its shards"),
    "engineless_forward": Witness(test_engineless.test_one_block_is_gathered_at_a_time, [], r"assert set\(seen\) =="),
    "engine_tracking": Witness(test_merge.test_merged_model_trains_under_a_new_engine, [], "'status': 'INFLIGHT'"),
    "generate": Witness(test_engineless.test_generate_to_different_lengths_and_alone, [False], "_has_unfinished_seq"),
    "gather_context": Witness(test_gathered.test_nesting_in_any_order, [], r"shape \(7, 5\) into \(0,\)"),
    "gather_wait": Witness(test_gathered.test_gather_of_several_parameters_is_complete, [], DIFFERENT),
    "linear_bias": Witness(test_changes.test_bias_is_trained_beside_a_frozen_weight, [], "local variable 'dim'"),
    "wrapper_hooks": Witness(test_saving.test_classification_head, [], "ds_grads_remaining"),
    "init_dtype": Witness(test_pretrained.test_init_builds_in_the_dtype_that_it_is_given, [], "torch.bfloat16"),
    "tensor_values": Witness(test_pretrained.test_tensor_is_built_from_values_inside_init, [], r"new_empty\(\)"),
    "lockstep": Witness(
        test_lockstep.test_random_call_patterns_train_as_one_process,
        [0],
        "starting backward|scalar tensor|does not require grad",
    ),
    "block_fetch": Witness(test_budget.test_only_the_adapter_moves_when_the_model_fits, [0], "assert moved =="),
    "requires_grad": Witness(test_updates.test_weight_that_no_rank_has_used_is_left_alone, [], "off by"),
    "optimizer_shapes": Witness(test_updates.test_optimizer_that_looks_at_shapes_gets_whole_weights, [{}], "off by"),
    "gradients": Witness(test_gradients.test_zero_grad_drops_only_what_no_step_has_followed, [{}], "off by"),
    "list_arguments": Witness(
        test_changes.test_module_writes_into_a_list_that_it_is_given, [], r"assert \(1, \[0\]\) =="
    ),
    "from_pretrained": Witness(
        test_pretrained.test_ranks_that_load_without_the_others_get_a_whole_model, [], "in _zero_init_param"
    ),
    "trainer_evaluate": Witness(test_trainer.test_evaluation_before_training, [], r"trainer\.train\(\)"),
    "serve_peers": Witness(test_saving.test_one_rank_saves_a_merged_model, ["destroying the group"], "PeerError"),
    "true_weights": Witness(test_loading.test_cast_and_count, [], "assert 0 == 22496"),
    "load_state_dict": Witness(test_loading.test_load_state_dict, [], WHOLE),
    "dtype_cast": Witness(test_loading.test_cast_and_count, [], MOVED),
    "deepcopy": Witness(test_loading.test_deepcopy_is_independent_and_partitioned, [0], WHOLE),
    "load_adapter": Witness(test_loading.test_transformers_own_adapter_support, [{}], DIFFERENT),
    "model_save": Witness(
        test_saving.test_whole_model_is_saved_as_transformers_saves_it, [tiny.gpt2], r"keys of the mappings|index\.json"
    ),
    "trainer_save": Witness(test_trainer.test_merged_model_reloads, [], "failed to find optimizer param"),
    "peft_create": Witness(test_tuners.test_adapter_created_inside_init, ["IA3"], WHOLE),
    "peft_edit": Witness(test_loading.test_hotswap, [], WHOLE)
    if tiny.OLD_STACK
    else Witness(test_tuners.test_one_rank_evaluates_an_adapter_that_projects_itself, [], "changing a weight inside"),
    "peft_merge": Witness(test_merge.test_merge_moves_no_frozen_weight, [], MOVED),
    "peft_save": Witness(test_saving.test_failed_save_leaves_the_earlier_one_and_fails_on_all_ranks, [], "== before"),
    "peft_state_dict": Witness(test_saving.test_classification_head, [], "PartitionedTensor"),
    "diffusers_load": Witness(
        test_architectures.test_diffusers_loads_and_saves_partitioned, [{}], "meta tensor|_ds_zero_init_dtype"
    ),
    "diffusers_ema": Witness(test_writes.test_moving_averages_of_diffusers_and_torch, [], "name 'deepspeed' is not"),
    "safetensors_save": Witness(test_reads.test_safetensors_holds_no_whole_weight_afterwards, [], "assert not"),
    "torch_compile": Witness(test_autograd.test_compiled_engine_and_compiled_function, [], "_dynamo"),
    "checkpoints": Witness(test_engine_resume.test_one_rank_saves_a_checkpoint, ["in a barrier"], "RankMismatchError"),
    "trainer_checkpoints": Witness(test_trainer.test_resume_from_the_adapter_alone, [], "valid checkpoint"),
    "four_bit_load": Witness(test_large_models.test_four_bit_model_is_partitioned_as_it_loads, [False], "assert"),
    "easyanimate": Witness(test_large_models.test_easyanimates_loader_partitions, [], "assert all"),
    "single_rank": Witness(test_launchers.test_trainer_without_a_launcher, [], "No module named 'mpi4py'"),
}
HANGS = {"generate", "from_pretrained"}
RETIRED = {"num_parameters"}  # true_weights does its work
NEEDED_HERE = {
    "gather_wait": tiny.older(deepspeed, "0.17"),
    "linear_bias": tiny.older(deepspeed, "0.17"),
    "init_dtype": tiny.older(deepspeed, "0.16.5") and not deepspeed.get_accelerator().is_fp16_supported(),
    "wrapper_hooks": tiny.older(deepspeed, "0.18.3") and not tiny.older(deepspeed, "0.17.6"),
    "load_adapter": not tiny.OLD_STACK,
    "four_bit_load": not tiny.OLD_STACK,
}


def test_every_patch_has_a_witness():
    assert WITNESSES.keys() | RETIRED == ds_peft_patch.status().keys()


@pytest.mark.cpu("forks its own ranks")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.versions] if name in NEEDED_HERE else [])
        for name in WITNESSES
        if NEEDED_HERE.get(name, True)
    ],
)
def test_witness_needs_the_patch(tmp_path, name):
    witness = WITNESSES[name]

    def outcome(skipped, timeout):
        def run():
            ds_peft_patch.disable()
            os.environ["DS_PEFT_PATCH_SKIP"] = skipped
            ds_peft_patch.enable()
            witness.test(Job(default_config(), folder), *witness.arguments)

        (folder := tmp_path / (skipped or "on")).mkdir()
        # The rank with the symptom may not be the first to fail, so it gets time to.
        return launcher.run_forked(run, 1 if name == "single_rank" else 2, timeout, grace=3)

    with_it = outcome("", 120)
    assert with_it.ok, with_it.report()
    without = outcome(name, 6 if name in HANGS else 120)
    assert re.search(witness.symptom, without.report(), re.DOTALL), without.report() or "it passes without"
