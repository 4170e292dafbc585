"""A tiny model of any of transformers' architectures, from its default config."""

import inspect
import re

import torch
import transformers as tf
import transformers_inputs
from transformers.models.auto import modeling_auto
from transformers_recipes import SETTINGS

_TASKS = {
    "text": ["CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM"],
    "vision-language": ["IMAGE_TEXT_TO_TEXT"],
    "speech": ["CTC", "SPEECH_SEQ_2_SEQ"],
}
_MOST = 9_000_000  # parameters
_SEED_WITHOUT_MEDIA = 8  # rank 1 in the second step, so that the ranks run different modules
# The first pattern that matches a setting's name gives its largest value.
_SIZES = {
    r"num_feat_extract_layers": 99,
    r"vocab_size\w*|\w+_vocab_size": 99,
    r"\w*(num|n)_\w*heads?(_kv)?|\w*attention_heads|num_query_groups": 2,
    r"\w*(n|topk)_groups?|\w*shared_experts|\w*expand": 1,
    r"\w*experts_per_tok\w*|moe_topk|moe_k|top_k_experts": 2,
    r"\w*(num|n)_\w*experts": 4,
    r"\w*(qk_rope|qk_nope)_head_dim|rotary_dim": 8,
    r"codebook_dim|base_channels|latent_channels|num_embeddings": 32,
    r"\w*head_(dim|size)|d_kv|d_head|kv_channels|qk_head_dim|\w*lora_rank|\w*state_size|\w*d_state|\w*chunk_size": 16,
    r"\w*(intermediate|ffn|ff|inner|mlp)\w*_(size|dim)\w*|d_ff|n_inner|d_inner|dff|dim_ff": 48,
    r"\w*(hidden|embed|embedding|embed_proj|projection)_(size|dim)\w*|d_model|d_embed|n_embd|dim|emb_dim|lru_width": 32,
    r"\w*(num|n)_\w*layers?|(en|de)coder_layers|depth": 2,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"\w*max_position\w*|n_positions|max_seq_len": 128,
    r"\w*(num_query_tokens|mm_tokens_per_image|n_latents|latent_query_num|image_seq_length)": 4,
}
# Some configs leave these open, and the model needs them.
_NEEDED = {"vocab_size": 99, "head_dim": 16, "n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}


def architectures(group):
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in reversed(_TASKS[group])]
    return dict(sorted({kind: name for table in tables for kind, name in table.items()}.items()))


def model_of(name):
    """Raises if no way of shrinking gives a model that runs. Some architectures need more layers to have every kind."""
    cls = getattr(tf, name)
    for layers in (2, 4, 8):
        try:
            config = _shrunk(cls.config_class(), layers)
            with torch.device("meta"):
                if (size := sum(param.numel() for param in cls(config).parameters())) > _MOST:
                    raise ValueError(f"it still has {size:,} parameters")
            torch.manual_seed(0)
            model = cls(config).eval()
            for param in model.parameters():  # A layer that starts at zero would hide all before it.
                param.data += 0.02 * torch.randn_like(param)
            cls.sweep_input = transformers_inputs.find(model)
            return model
        except Exception as error:
            failure = error
    raise failure


def output_of(model, seed):
    forms = getattr(model, "module", model).sweep_input
    return transformers_inputs.logits(model, forms[-1 if seed == _SEED_WITHOUT_MEDIA else 0], seed)


def lacks_media(model):
    """Whether the model takes images or sounds, and the sweep has found no form of them that it runs on."""
    takes = re.search("pixel|patches|input_(features|values)", " ".join(inspect.signature(model.forward).parameters))
    return takes and all(name.endswith("input_ids") for name in model.sweep_input[0])


def _shrunk(config, layers):
    settings, before = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, tf.PretrainedConfig):
            settings[name] = _shrunk(value, layers).to_dict()
            if name == "decoder" and hasattr(value, "add_cross_attention"):
                settings[name] |= {"is_decoder": True, "add_cross_attention": True}
        elif name == "image_size" and type(value) is int and type(patch := getattr(config, "patch_size", 0)) is int:
            settings[name] = min(value, 4 * patch or 64)
        elif name == "image_grid_pinpoints":
            settings[name] = [[_shrunk(config.vision_config, layers).image_size] * 2]
        elif name in ("image_token_index", "audio_token_id", "video_token_index") and value is None:
            settings[name] = 89
        elif value is None and name in _NEEDED:
            settings[name] = _NEEDED[name]
        elif type(value) is int and name.endswith(("_token_id", "_token_index")):
            settings[name] = value if value < 90 else 90 + len(settings) % 9
        elif type(value) is int and (size := next((n for p, n in _SIZES.items() if re.fullmatch(p, name)), None)):
            settings[name] = min(value, layers if size == 2 and re.search("layer|depth", name) else size)
        elif isinstance(value, list) and len(value) == before and not name.startswith("conv_"):
            settings[name] = [*value[: layers - 1], value[-1]] if layers < before else value
        elif isinstance(value, float) and re.search("drop|jitter", name):
            settings[name] = 0.0
    if "qk_rope_head_dim" in settings:  # Latent attention derives these from its parts.
        settings |= {name: size for name, size in (("head_dim", 8), ("qk_head_dim", 16)) if name in settings}
    rope = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" in rope and ("mrope_section" in rope or _has_mrope(config)):  # Its parts add up to half a head.
        width = int(settings.get("qk_rope_head_dim", 16) * rope.get("partial_rotary_factor", 1)) // 2
        parts = len(rope.get("mrope_section", "thw"))
        settings["rope_parameters"] = rope | {"mrope_section": [(width + i) // parts for i in reversed(range(parts))]}
    recipe = SETTINGS.get(type(config).__name__.removesuffix("Config"), {})
    return type(config)(**settings | {"use_cache": False} | recipe)


def _has_mrope(config):
    return "mrope_section" in (getattr(config, "ignore_keys_at_rope_validation", None) or ())
