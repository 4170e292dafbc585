"""Writes the tiny models and the data that the programs train on."""

import json
from pathlib import Path

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_TEXT = "every rank holds one slice of each weight and the engine gathers them"
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIZES = {"hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 2, "num_attention_heads": 2}


def write(folder):
    _write_models(folder)
    _write_data(folder)


def _write_models(folder):
    vocabulary = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    bytewise = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bytewise.add_special_tokens(_SPECIAL)
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, pad_token=_SPECIAL[0], eos_token=_SPECIAL[2], chat_template=_CHAT
    )
    sizes = _SIZES | {"vocab_size": len(vocabulary), "pad_token_id": 0, "eos_token_id": 2, "initializer_range": 0.1}
    torch.manual_seed(0)
    decoder = tf.Qwen2ForCausalLM(tf.Qwen2Config(**sizes, num_key_value_heads=2))
    encoder = tf.BertModel(tf.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0))
    for name, model in (("decoder", decoder), ("encoder", encoder)):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def _write_data(folder):
    """Each program has its own names for the same columns."""
    rows = [[" ".join(_TEXT.split()[(row + shift) % 9 :][: 2 + row % 3]) for shift in (0, 3, 5)] for row in range(16)]
    chats = [[{"role": "user", "content": asked}, {"role": "assistant", "content": good}] for asked, good, _ in rows]
    tables = {
        "chats": [{"messages": chat} for chat in chats],
        "preferences": [{"prompt": asked, "chosen": good, "rejected": bad} for asked, good, bad in rows],
        "chat_preferences": [
            {"messages": chat, "rejected_response": row[2]} for chat, row in zip(chats, rows, strict=True)
        ],
    }
    for name, table in tables.items():
        (folder / name).mkdir()
        for split, part in (("train", table), ("test", table[:4])):
            (folder / name / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    file = {"file_name": "preferences/train.jsonl"}
    catalogue = {
        "sft": file | {"columns": {"prompt": "prompt", "query": None, "response": "chosen"}},
        "dpo": file | {"ranking": True, "columns": {"query": None} | {key: key for key in tables["preferences"][0]}},
    }
    (folder / "dataset_info.json").write_text(json.dumps(catalogue))  # LLaMA-Factory's


if __name__ == "__main__":
    write(Path())
