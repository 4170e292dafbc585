"""A tiny model of any of transformers' architectures, from its default config."""

import re

import torch
import transformers as tf
from transformers.models.auto import modeling_auto

_TASKS = {
    "text": ["CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM"],
    "vision-language": ["IMAGE_TEXT_TO_TEXT"],
    "speech": ["CTC", "SPEECH_SEQ_2_SEQ"],
}
_MOST = 6_000_000  # parameters
# The first pattern that matches a setting's name gives its largest value.
_SIZES = {
    r"vocab_size\w*|\w+_vocab_size": 99,
    r"\w*(num|n)_\w*heads?(_kv)?|\w*attention_heads|num_query_groups": 2,
    r"\w*(n|topk)_groups?|\w*shared_experts|\w*expand": 1,
    r"\w*experts_per_tok\w*|moe_topk|moe_k|top_k_experts": 2,
    r"\w*(num|n)_\w*experts": 4,
    r"\w*(qk_rope|qk_nope)_head_dim|rotary_dim": 8,
    r"\w*head_(dim|size)|d_kv|d_head|kv_channels|qk_head_dim|\w*lora_rank|\w*state_size|\w*d_state|\w*chunk_size": 16,
    r"\w*(intermediate|ffn|ff|inner|mlp)\w*_(size|dim)\w*|d_ff|n_inner|d_inner|dff|dim_ff": 48,
    r"\w*(hidden|embed|embedding|embed_proj|projection)_(size|dim)\w*|d_model|d_embed|n_embd|dim|emb_dim|lru_width": 32,
    r"\w*(num|n)_\w*layers?|(en|de)coder_layers|depth": 2,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"\w*max_position\w*|n_positions|max_seq_len": 128,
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
            output_of(model := cls(config).eval(), 0)
            return model
        except Exception as error:
            failure = error
    raise failure


def output_of(model, seed):
    return model(**_batch_for(getattr(model, "module", model), seed)).logits


def _batch_for(model, seed):
    generator = torch.Generator().manual_seed(seed)
    ids, config, name = torch.randint(3, 25, (1, 8), generator=generator), model.config, model.main_input_name
    batch = {"decoder_input_ids": ids} if getattr(config, "is_encoder_decoder", False) else {}
    if name == "input_values":
        return batch | {name: torch.randn(1, 1600, generator=generator)}
    if name == "input_features" and hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        return batch | {name: torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions, generator=generator)}
    return batch | {"input_ids": ids}


def _shrunk(config, layers):
    settings, before = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, tf.PretrainedConfig):
            settings[name] = _shrunk(value, layers).to_dict()
        elif value is None and name in _NEEDED:
            settings[name] = _NEEDED[name]
        elif type(value) is int and name.endswith(("_token_id", "_token_index")):
            settings[name] = value if value < 90 else 90 + len(settings) % 9
        elif type(value) is int and (size := next((n for p, n in _SIZES.items() if re.fullmatch(p, name)), None)):
            settings[name] = min(value, layers if size == 2 and re.search("layer|depth", name) else size)
        elif isinstance(value, list) and len(value) == before:
            settings[name] = [*value[: layers - 1], value[-1]] if layers < before else value
        elif isinstance(value, float) and re.search("drop|jitter", name):
            settings[name] = 0.0
    if "qk_rope_head_dim" in settings:  # Latent attention derives these from its parts.
        settings |= {name: size for name, size in (("head_dim", 8), ("qk_head_dim", 16)) if name in settings}
    if sections := (rope := getattr(config, "rope_parameters", None) or {}).get("mrope_section"):
        settings["rope_parameters"] = rope | {
            "mrope_section": [8 - 2 * (len(sections) - 1), *[2] * (len(sections) - 1)]
        }
    return type(config)(**settings | {"use_cache": False})
