"""Takes a tuner through PEFT's life cycle, unpartitioned and partitioned, and compares each step."""

import copy
import dataclasses
import functools

import peft
import tiny
import torch
import torch.distributed as dist
from harness import gathered_names, same, saved, weights
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING

import ds_peft_patch

STEPS = ["create", "train", "save", "load", "merge", "unmerge", "unload"]
LINEAR = {"target_modules": ["q_proj", "down_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}

# What a tuner needs to fit a tiny model. One that is not listed runs on its defaults.
OPTIONS = {
    "ADALORA": {"total_step": 10},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"target_modules": "self_attn", "adapter_len": 3, "adapter_layers": 1, "task_type": "CAUSAL_LM"},
    "BEFT": {"target_modules": ["q_proj"]},
    "BONE": {"r": 4},
    "C3A": {"block_size": 4},
    "CPT": {"cpt_token_ids": [4, 5, 6], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 3]},
    "FOURIERFT": {"n_frequency": 50, "scaling": 10},
    "GRALORA": {"r": 4, "alpha": 4},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MISS": {"r": 4},
    "MULTITASK_PROMPT_TUNING": {"num_tasks": 2},
    "OFT": {"r": 0, "oft_block_size": 4},
    "OSF": {"effective_rank": 8},
    "P_TUNING": {"encoder_hidden_size": 10},
    "POLY": {"n_tasks": 2, "task_type": "CAUSAL_LM"},
    "PSOFT": {"r": 4, "psoft_alpha": 4},
    "PVERA": {"r": 4},
    "RANDLORA": {"r": 4, "randlora_alpha": 4},
    "ROAD": {"group_size": 4},
    "SHADOW": {"target_modules": None, "task_type": "CAUSAL_LM", "shadow_dropout": 0.0},
    "SHIRA": {"r": 2, "random_seed": 1},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": list(range(3, 80, 2))},
    "VBLORA": {"num_vectors": 6, "vector_length": 4, "save_only_topk_weights": True},
    "VERA": {"r": 4},
    "WAVEFT": {"n_frequency": 50, "scaling": 2},
    "XLORA": {"hidden_size": 32, "xlora_size": 8, "xlora_dropout_p": 0.0, "task_type": "CAUSAL_LM"},
}
TIED = functools.partial(tiny.llama, tie_word_embeddings=True)
VARIANTS = {
    "DoRA": ({"use_dora": True}, tiny.llama),
    "rsLoRA": ({"use_rslora": True}, tiny.llama),
    "PiSSA": ({"init_lora_weights": "pissa"}, tiny.llama),
    "OLoRA": ({"init_lora_weights": "olora"}, tiny.llama),
    "rank patterns": ({"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"down_proj": 3}}, tiny.llama),
    "base biases": ({"bias": "all"}, tiny.qwen2),
    "lora_bias": ({"lora_bias": True, "target_modules": ["q_proj"]}, tiny.qwen2),
    "embeddings": ({"target_modules": ["embed_tokens", "q_proj"]}, tiny.llama),
    "Conv1D": ({"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}, tiny.gpt2),
    "Conv2d": ({"target_modules": ["patch_embedding", "linear_1"]}, tiny.video_llava),
    "target_parameters": (
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        tiny.mixtral,
    ),
    "trainable tokens": ({"trainable_token_indices": list(range(3, 80, 2))}, TIED),
    "tied head": ({"target_modules": ["lm_head", "q_proj"]}, TIED),
    "modules_to_save, tied": ({"modules_to_save": ["embed_tokens", "lm_head"]}, TIED),
    "ensure_weight_tying": ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, TIED),
    "layer_replication": ({"layer_replication": [(0, 2), (1, 2)]}, tiny.llama),
}


def _fields(cls):
    return {field.name for field in dataclasses.fields(cls)}


def _cases():
    cases = {}
    for kind, cls in PEFT_TYPE_TO_CONFIG_MAPPING.items():
        name = getattr(kind, "value", kind)
        common = PROMPT if "num_virtual_tokens" in _fields(cls) else LINEAR if "target_modules" in _fields(cls) else {}
        if name != "ADAPTION_PROMPT" or not tiny.OLD_STACK:  # PEFT 0.14's does not run on transformers 4.49 at all.
            cases[name] = (cls, common | OPTIONS.get(name, {}), tiny.qwen2 if name == "BEFT" else tiny.llama)
    for name, (options, build) in VARIANTS.items():
        if options.keys() <= _fields(peft.LoraConfig):
            cases[f"LORA, {name}"] = (peft.LoraConfig, LINEAR | options, build)
    cases["OFT, constrained"] = (peft.OFTConfig, LINEAR | OPTIONS["OFT"] | {"coft": True, "eps": 0.01}, tiny.llama)
    return dict(sorted(cases.items()))


CASES = _cases()


def _batch(name, step, rank):
    if "Conv2d" in name:
        return tiny.video_llava_batch("iv", step, rank)
    batch = {"input_ids": tiny.ids(step, rank), "labels": tiny.ids(step, rank), "use_cache": False}
    if name in ("POLY", "MULTITASK_PROMPT_TUNING"):
        batch["task_ids"] = torch.tensor([rank % 2], device=tiny.device())
    return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}


def _life_cycle(job, name, load_base, partitioned):
    """Yields what each step gives."""
    cls, options, _ = CASES[name]
    folder = job.folder / f"saved-{partitioned}"

    def loss(model, step, rank):
        torch.manual_seed(10 * step + rank)
        return model(**_batch(name, step, rank)).loss

    def state(model):
        with torch.no_grad():
            torch.manual_seed(0)
            return weights(model) | {"logits": model.eval()(**_batch(name, 9, job.rank)).logits}

    base = load_base()
    if name == "XLORA":
        base.config.use_cache = False
        options = options | {"adapters": {str(i): str(job.folder / "expert") for i in range(2)}}
    torch.manual_seed(1)
    model = peft.get_peft_model(base, cls(**copy.deepcopy(options)))
    yield state(model)

    trainable = [param for param in model.parameters() if param.requires_grad]
    with ds_peft_patch.gathered(
        trainable, write=True
    ):  # Many tuners start as the identity, which any merge gets right.
        for seed, param in enumerate(trainable):
            param.data += 0.03 * tiny.noise(*param.shape, seed=seed)
    model.train()
    if partitioned:
        job.train(job.engine(model, lr=0.01), loss)
    else:
        job.train_plain(model, loss, lr=0.01)
    yield state(model)

    if partitioned or job.rank == 0:
        model.save_pretrained(folder)
    dist.barrier()
    yield saved(folder)

    base = load_base()
    base.config.use_cache = False
    torch.manual_seed(2)
    loaded = peft.PeftModel.from_pretrained(base, job.folder / "saved-False")
    peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(job.folder / "saved-False")))
    yield {"into a new model": state(loaded), "into the trained one": state(model)}

    model.merge_adapter()
    yield state(model)
    try:
        model.unmerge_adapter()
    except NotImplementedError:
        yield None
    else:
        yield state(model)
    merged = model.merge_and_unload()
    assert not gathered_names(loaded.merge_and_unload())
    yield state(merged)


def run(job, name):
    """Each step's result: "yes", "n/a" where PEFT cannot do it unpartitioned, or "refused"."""
    torch.manual_seed(0)
    source = CASES[name][2]()
    path = job.save(source)
    if name == "XLORA":
        job.save(tiny.lora(job.plain(type(source), path)), "expert")
    wanted = []
    try:
        wanted.extend(_life_cycle(job, name, lambda: job.plain(type(source), path), partitioned=False))
    except Exception:
        if len(wanted) < 3:
            raise  # The case itself is wrong.
    results = dict.fromkeys(STEPS, "n/a")
    with job.zero3():
        steps = _life_cycle(job, name, lambda: type(source).from_pretrained(path), partitioned=True)
        for index, want in enumerate(wanted):
            try:
                same(next(steps), want, 2e-4)
            except ds_peft_patch.UnsupportedError:
                return results | dict.fromkeys(STEPS[index : len(wanted)], "refused")
            except AssertionError as error:
                raise AssertionError(f"{STEPS[index]}: {error}") from error
            results[STEPS[index]] = "n/a" if want is None else "yes"
    return results
