"""Tiny random models of the real classes, with sizes that do not divide by the number of ranks, and their batches."""

import deepspeed
import peft
import torch
import transformers as tf
from diffusers import EasyAnimateTransformer3DModel
from packaging.version import Version
from transformers import (
    BertModel,
    CLIPModel,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    MixtralForCausalLM,
    Qwen2ForCausalLM,
    Qwen2VLForConditionalGeneration,
    T5ForConditionalGeneration,
    Trainer,
    VideoLlavaForConditionalGeneration,
)


def older(library, version):
    return Version(library.__version__).release < Version(version).release


OLD_STACK = older(tf, "5")
IMAGE, VIDEO, VISION_START, VISION_END = 83, 84, 85, 86
TEXT = {
    "vocab_size": 89,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
VISION = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2, "num_attention_heads": 2}


def device():
    return deepspeed.get_accelerator().current_device_name()


def on_standin():
    return device().startswith("standin")


def llama(**config):
    return LlamaForCausalLM(tf.LlamaConfig(**TEXT | config))


def classifier(**config):
    return LlamaForSequenceClassification(tf.LlamaConfig(**TEXT | config))


def qwen2(**config):
    return Qwen2ForCausalLM(tf.Qwen2Config(**TEXT | config))


def mixtral(**config):
    return MixtralForCausalLM(tf.MixtralConfig(**TEXT | config, num_local_experts=6, num_experts_per_tok=1))


def gpt2(**config):
    dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    sizes = {"vocab_size": 89, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 40}
    return GPT2LMHeadModel(tf.GPT2Config(**sizes, **dropouts, bos_token_id=1, eos_token_id=2, **config))


def bert():
    return BertModel(tf.BertConfig(vocab_size=89, **VISION))


def t5():
    sizes = {"vocab_size": 89, "d_model": 16, "d_kv": 8, "d_ff": 22, "num_layers": 2, "num_heads": 2}
    return T5ForConditionalGeneration(tf.T5Config(**sizes, decoder_start_token_id=0))


def clip():
    text, vision = VISION | {"vocab_size": 89, "eos_token_id": 2}, VISION | {"image_size": 8, "patch_size": 4}
    return CLIPModel(tf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=10))


def qwen2_vl():
    text = TEXT | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    config = tf.Qwen2VLConfig(
        **(text if OLD_STACK else {"text_config": text}),
        vision_config={"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
    )
    return Qwen2VLForConditionalGeneration(config)


def video_llava():
    config = tf.VideoLlavaConfig(
        vision_config=tf.CLIPVisionConfig(**VISION, image_size=8, patch_size=4),
        text_config=tf.LlamaConfig(**TEXT),
        image_token_index=IMAGE,
        video_token_index=VIDEO,
        image_seq_length=4,
        video_seq_length=40,
    )
    return VideoLlavaForConditionalGeneration(config)


def easyanimate():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "time_embed_dim": 8, "text_embed_dim": 32}
    video = {"in_channels": 4, "out_channels": 4, "patch_size": 2, "sample_width": 8, "sample_height": 8}
    return EasyAnimateTransformer3DModel(**sizes, **video, num_layers=2, mmdit_layers=2)


def lora(model, targets=("q_proj", "v_proj", "down_proj"), **config):
    """The same non-zero adapter every time."""
    torch.manual_seed(5)
    config = peft.LoraConfig(r=3, target_modules=list(targets), init_lora_weights=False, **config)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device())


def ids(step=0, rank=0, length=7):
    return torch.randint(3, 80, (1, length), generator=torch.Generator().manual_seed(97 * step + rank)).to(device())


def lm_loss(model, step, rank):
    return model(input_ids=ids(step, rank), labels=ids(step, rank)).loss


def _with_tokens(step, rank, extra, batch):
    tokens = torch.tensor([[*ids(step, rank)[0].tolist(), *extra, 7]], device=device())
    return {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens), **batch}


def qwen2_vl_batch(media, step=0, rank=0):
    """`media` has an "i" for an image and a "v" for a video."""
    extra, batch, grid = [], {}, torch.tensor([[1, 4, 4]], device=device())
    if "i" in media:
        extra += [VISION_START, *[IMAGE] * 4, VISION_END]
        batch |= {"pixel_values": noise(16, 24, seed=step + rank), "image_grid_thw": grid}
    if "v" in media:
        extra += [VISION_START, *[VIDEO] * 4, VISION_END]
        batch |= {"pixel_values_videos": noise(16, 24, seed=step - rank), "video_grid_thw": grid}
    batch = _with_tokens(step, rank, extra, batch)
    if not OLD_STACK:
        batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE).int() + (batch["input_ids"] == VIDEO).int() * 2
    return batch


def video_llava_batch(media, step=0, rank=0):
    batch = {"pixel_values_images": noise(1, 3, 8, 8, seed=step + rank)} if "i" in media else {}
    batch |= {"pixel_values_videos": noise(1, 8, 3, 8, 8, seed=step - rank)} if "v" in media else {}
    return _with_tokens(step, rank, [IMAGE] * 4 * ("i" in media) + [VIDEO] * 40 * ("v" in media), batch)


def trainer(model, folder, config, data=None, **arguments):
    """SGD in one group, as DeepSpeed 0.16 drops Trainer's empty second one. `model()` runs once config is live."""
    config = config and config | {"train_batch_size": "auto", "gradient_clipping": "auto"}
    defaults = {"max_steps": 2, "per_device_train_batch_size": 1, "max_grad_norm": 0.0, "save_strategy": "no"}
    defaults |= {"use_cpu": device() == "cpu", "report_to": [], "lr_scheduler_type": "constant", "disable_tqdm": True}
    defaults |= {"dataloader_pin_memory": False}  # Some tests' batches are on the device already.
    args = tf.TrainingArguments(folder, deepspeed=config, **defaults | arguments)
    model = model()
    sgd = torch.optim.SGD, {"params": [param for param in model.parameters() if param.requires_grad], "lr": 0.1}
    data = data or [{"input_ids": ids()[0].cpu(), "labels": ids()[0].cpu()}] * 12
    trainer = Trainer(model, args, train_dataset=data, optimizer_cls_and_kwargs=sgd)
    trainer.model_accepts_loss_kwargs = False  # The model's own mean loss; Trainer's token counts differ by version.
    return trainer
