"""For each patch, a test that passes with it must fail without it."""

import os

import deepspeed
import pytest
import test_architectures
import test_embedding
import test_engineless
import test_gathered
import test_launchers
import test_loading
import test_lockstep
import test_merge
import test_saving
import test_trainer
import test_tuners
import tiny

import ds_peft_patch
from pytest_ds_peft_patch import launcher

WITNESSES = {
    "embedding_forward": (test_embedding.test_few_ids_move_rows_and_many_move_the_table,),
    "embedding_from_pretrained": (test_embedding.test_from_pretrained, True, True),
    "engineless_forward": (test_engineless.test_forward, "llama"),
    "engine_tracking": (test_merge.test_merged_model_trains_under_a_new_engine,),
    "generate": (test_engineless.test_generate_to_different_lengths_and_alone, False),
    "gather_context": (test_gathered.test_nesting_in_any_order,),
    "gather_wait": (test_gathered.test_gather_of_several_parameters_is_complete,),
    "linear_bias": (test_tuners.test_life_cycle, "LORA, base biases"),
    "lockstep": (test_lockstep.test_random_call_patterns_train_as_one_process, 0),
    "serve_peers": (test_saving.test_one_rank_saves_a_merged_model, "destroying the group"),
    "load_state_dict": (test_loading.test_load_state_dict,),
    "dtype_cast": (test_loading.test_cast_and_count,),
    "num_parameters": (test_loading.test_cast_and_count,),
    "deepcopy": (test_loading.test_deepcopy_is_independent_and_partitioned, 0),
    "load_adapter": (test_loading.test_transformers_own_adapter_support, {}),
    "model_save": (test_saving.test_whole_model_is_saved_as_transformers_saves_it, tiny.gpt2),
    "trainer_save": (test_trainer.test_merged_model_reloads,),
    "peft_create": (test_merge.test_fresh_adapter_that_differs_by_rank_merges_as_rank_zeros, True),
    "peft_edit": (test_loading.test_hotswap,),
    "peft_merge": (test_merge.test_merge_train_on_and_save, {}),
    "peft_save": (test_saving.test_failed_save_leaves_the_earlier_one_and_fails_on_all_ranks,),
    "peft_state_dict": (test_saving.test_classification_head,),
    "diffusers_load": (test_architectures.test_diffusers_loads_and_saves_partitioned, {}),
    "easyanimate": (test_architectures.test_lora_network_of_the_original_repository,),
    "single_rank": (test_launchers.test_trainer_without_a_launcher,),
}
FOR_ONE_STACK = {"gather_wait": True, "linear_bias": True, "load_adapter": False}  # whether that is the old one


def test_every_patch_has_a_witness():
    assert WITNESSES.keys() == ds_peft_patch.status().keys()


@pytest.mark.parametrize(
    "name", [name for name in WITNESSES if FOR_ONE_STACK.get(name, tiny.OLD_STACK) == tiny.OLD_STACK]
)
def test_witness_fails_without_the_patch(job, name):
    test, *arguments = WITNESSES[name]

    def run():
        ds_peft_patch.disable()
        os.environ["DS_PEFT_PATCH_SKIP"] = name
        ds_peft_patch.enable()
        test(job, *arguments)

    if deepspeed.get_accelerator().device_name() != "cpu":
        pytest.skip("forks its own ranks")
    outcome = launcher.run_forked(run, 1 if name == "single_rank" else 2, timeout=12, grace=0)
    print(outcome.report())
    assert not outcome.ok
