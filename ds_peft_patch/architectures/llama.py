"""Llama: dense and text-only."""

from ds_peft_patch.architectures.registry import register_architecture

register_architecture(
    "llama",
    models=["LlamaModel", "LlamaForCausalLM", "LlamaForSequenceClassification", "LlamaForTokenClassification"],
    blocks=["LlamaDecoderLayer"],
    uniform=True,
)
