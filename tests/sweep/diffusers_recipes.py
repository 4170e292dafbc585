"""What the rules in of_diffusers.py cannot guess. Among inputs, a tuple stands for a random tensor of that shape."""

import torch

_ONES, _RANGE, _TOKENS, _VIDEO = torch.ones(1, 4, dtype=torch.bool), torch.arange(4), (1, 4, 32), (1, 3, 1, 32, 32)
_HEAD = {"axes_dims": [8, 4, 4], "in_visual_dim": 4, "out_visual_dim": 4}
_PACKED = {"hidden_states": (1, 4, 96), "timestep_indices": torch.zeros(8).long(), "text_indices": _RANGE}
_PACKED |= {"position_ids": (8, 3), "token_tags": 1 - torch.arange(8) // 4}

SETTINGS = {
    "AutoencoderKLHunyuanImage": {"block_out_channels": [32, 32], "spatial_compression_ratio": 2}
    | {"in_channels": 3, "out_channels": 3, "latent_channels": 4, "layers_per_block": 1, "sample_size": 8},
    "AutoencoderKLHunyuanImageRefiner": {"latent_channels": 4},
    "AutoencoderKLHunyuanVideo15": {"latent_channels": 4},
    "AutoencoderKLKVAEAudio": {"encoder_rates": [2], "decoder_rates": [2]},
    "AutoencoderKLLTX2Video": {
        "patch_size": 1,
        "block_out_channels": [8, 16, 32, 64],
        "decoder_block_out_channels": [8, 16, 32],
    },
    "AutoencoderOobleck": {"decoder_input_channels": 16},
    "AutoencoderKLMiniMaxH3Audio": {"encoder_rates": [2], "decoder_rates": [2], "decoder_kernel_sizes": [4]},
    "AutoencoderRAE": {"encoder_hidden_size": 64, "encoder_input_size": 28},
    "BriaFibo2Transformer2DModel": {"injection_layer_ids": [0]},
    "CosmosTransformer3DModel": {"concat_padding_mask": False},  # That needs torchvision.
    "EasyAnimateTransformer3DModel": {"patch_size": 2, "out_channels": 32, "text_embed_dim_t5": 32},
    "HiDreamImageTransformer2DModel": {"patch_size": 2, "caption_channels": [32, 32], "llama_layers": [0, 0]}
    | {"max_resolution": [8, 8], "axes_dims_rope": [8, 4, 4]},
    "HunyuanVideoFramepackTransformer3DModel": {"has_image_proj": True, "has_clean_x_embedder": True},
    "Ideogram4Transformer2DModel": {"mrope_section": [4, 2, 2]},
    "Kandinsky6SRTransformer3DModel": _HEAD,
    "Kandinsky6Transformer3DModel": _HEAD,
    "LatteTransformer3DModel": {"patch_size": 2, "norm_type": "ada_norm_single", "num_embeds_ada_norm": 9},
    "MiniMaxH3ImageTransformer2DModel": {"rope_freq_dim": 2},
    "MiniMaxH3Transformer3DModel": {"rope_freq_dim": 2},
    "MiniMaxMusic3Transformer1DModel": {"rotary_dim": 8},
    "NucleusMoEImageTransformer2DModel": {"mlp_ratio": 8},
    "OmniGenTransformer2DModel": {"pad_token_id": 0}
    | {"rope_scaling": {"short_factor": [1] * 8, "long_factor": [1] * 8, "type": "su"}},
    "PRXTransformer2DModel": {"axes_dim": [8, 8]},
    "SanaWMTransformer3DModel": {"num_layers": 2, "softmax_every_n": 2},
    "UNet1DModel": {"extra_in_channels": 64},
    "UNetSpatioTemporalConditionModel": {"projection_class_embeddings_input_dim": 96},
    "WanAnimateTransformer3DModel": {
        "motion_encoder_size": 16,
        "motion_encoder_channel_sizes": {"4": 8, "8": 8, "16": 8},
    }
    | {"inject_face_latents_blocks": 1},
    "WanVACETransformer3DModel": {"vace_layers": [0]},
}
INPUTS = {
    "AceStepTransformer1DModel": {"hidden_states": _TOKENS, "timestep_r": (1,), "context_latents": (1, 4, 160)},
    "AnyFlowFARTransformer3DModel": {"hidden_states": (1, 1, 16, 8, 8)}
    | {"timestep": (1, 1), "r_timestep": (1, 1), "chunk_partition": [1]},
    "AnyFlowTransformer3DModel": {"timestep": (1, 1), "r_timestep": (1, 1)},
    "AutoencoderKLMiniMaxH3": {"sample": (1, 3, 22, 32, 32)},
    "AutoencoderKLHunyuanImageRefiner": {"sample": _VIDEO},
    "AutoencoderKLHunyuanVideo15": {"sample": _VIDEO},
    "AutoencoderKLMochi": {"sample": _VIDEO},
    "BriaFibo2Transformer2DModel": {"encoder_hidden_states": (1, 2, 4, 32)},
    "BriaFiboTransformer2DModel": {"text_encoder_layers": (2, *_TOKENS)},
    "DiTTransformer2DModel": {"class_labels": _RANGE[:1]},
    "ErnieImageTransformer2DModel": {"text_lens": torch.tensor([4])},
    "GlmImageTransformer2DModel": {"prior_token_id": _RANGE[None, :1], "prior_token_drop": ~_ONES[0, :1]},
    "HiDreamImageTransformer2DModel": {"encoder_hidden_states_llama3": (1, *_TOKENS), "img_ids": None},
    "HunyuanVideo15Transformer3DModel": {"encoder_hidden_states_2": _TOKENS, "encoder_attention_mask_2": _ONES}
    | {"image_embeds": _TOKENS},
    "HunyuanVideoFramepackTransformer3DModel": {"image_embeds": _TOKENS, "indices_latents": _RANGE[:1]}
    | {"latents_clean": (1, 16, 1, 8, 8), "indices_latents_clean": _RANGE[:1]}
    | {"latents_history_2x": (1, 16, 2, 8, 8), "indices_latents_history_2x": _RANGE[:2]}
    | {"latents_history_4x": (1, 16, 4, 8, 8), "indices_latents_history_4x": _RANGE},
    "Ideogram4Transformer2DModel": {
        "position_ids": (1, 4, 3),
        "segment_ids": _ONES.long(),
        "indicator": 2 + _RANGE[None] // 2,
    },
    "JoyImageEditPlusTransformer3DModel": {"hidden_states": (1, 4, 16, 1, 2, 2), "shape_list": [[(1, 2, 2)]]},
    "Kandinsky5Transformer3DModel": {"hidden_states": (1, 1, 8, 8, 4), "text_rope_pos": _RANGE}
    | {"visual_rope_pos": [_RANGE[:1], _RANGE, _RANGE]},
    "Kandinsky6SRTransformer3DModel": {"hidden_states": (1, 1, 8, 8, 9)},
    "Kandinsky6Transformer3DModel": {"hidden_states": (1, 1, 8, 8, 9), "audio_hidden_states": (1, 4, 20)},
    "Krea2Transformer2DModel": {"encoder_hidden_states": (1, 4, 1, 32), "position_ids": (8, 3)},
    "LTX2VideoTransformer3DModel": {"audio_hidden_states": (1, 4, 128), "audio_num_frames": 4},
    "MiniMaxH3ImageTransformer2DModel": _PACKED | {"image_indices": _RANGE + 4, "pdd_step_index": 0},
    "MiniMaxH3Transformer3DModel": _PACKED
    | {"hidden_states": (1, 2, 96), "audio_hidden_states": (1, 2, 32)}
    | {"video_indices": _RANGE[:2] + 4, "audio_indices": _RANGE[:2] + 6},
    "MiniMaxMusic3Transformer1DModel": {"hidden_states": (1, 128, 4)},
    "OmniGenTransformer2DModel": {"input_ids": _RANGE[None], "input_img_latents": [], "input_image_sizes": {}}
    | {"attention_mask": torch.ones(1, 21, 21), "position_ids": torch.arange(21)[None]},
    "QwenImage21Transformer2DModel": {"img_shapes": [[(1, 2, 2)]], "img_mask": torch.arange(5)[None] == 4},
    "SanaWMTransformer3DModel": {"timestep": (1, 1, 1)},
    "TransformerTemporalModel": {"encoder_hidden_states": (64, 4, 32)},
    "UNet3DConditionModel": {"sample": (1, 4, 2, 32, 32)},
    "UNetControlNetXSModel": {"sample": (1, 4, 8, 8), "controlnet_cond": (1, 3, 64, 64)},
    "UNetSpatioTemporalConditionModel": {"sample": (1, 2, 8, 32, 32), "added_time_ids": (1, 3)},
    "WanAnimateTransformer3DModel": {"hidden_states": (1, 36, 2, 8, 8), "pose_hidden_states": (1, 16, 1, 8, 8)}
    | {"face_pixel_values": (1, 3, 1, 16, 16), "encoder_hidden_states_image": _TOKENS},
    "WanVACETransformer3DModel": {"control_hidden_states": (1, 96, 1, 8, 8)},
}
