"""The command of each program's jobs. `{out}` stands for the run's folder, and `{mode}` for its flags."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Program:
    jobs: dict[str, str]
    plain: str = ""  # the flags of the run that partitions nothing
    reference: str = ""  # the job that that run does, if not the same
    zero3: str = "--deepspeed zero3.json"
    adapter: str = "adapter_model.safetensors"  # a pattern for the file that is compared
    also: str = "*"  # one for another file that it must write
    inputs: str = "inputs.py"  # the script that writes its model and data
    stand_ins: str = ""  # the files on_cpu/for_*.py that it needs


# SGD shows a wrongly scaled gradient, which Adam would hide.
TRAINER = """--use_cpu true --bf16 false --fp16 false --report_to none --max_steps 4 --optim sgd
    --learning_rate 0.1 --per_device_train_batch_size 1 --per_device_eval_batch_size 1 --gradient_accumulation_steps 2
    --save_steps 2 --eval_strategy steps --eval_steps 2 --output_dir {out} {mode}"""
RANKS = "--nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}"
TRL = f"{RANKS} {TRAINER} --model_name_or_path decoder --use_peft --lora_dropout 0"
FACTORY = f"""llamafactory-cli train {TRAINER} --model_name_or_path decoder --template qwen --finetuning_type lora
    --do_train --dataset_dir . --val_size 4"""
SWIFT = f"""{TRAINER} --model decoder --model_type qwen2 --template qwen --tuner_type lora --lora_dropout 0
    --torch_dtype float32 --add_version false --check_model false --dataloader_num_workers 0"""
# With so large an epsilon, Adam acts as SGD does.
EASYANIMATE = """accelerate launch --use_deepspeed --deepspeed_config_file {mode} --zero3_init_flag true
    --deepspeed_multinode_launcher standard --num_processes 2 --main_process_port {port}
    {checkout}/scripts/train_lora.py --config_path {checkout}/config/easyanimate_video_v5.1_magvit_qwen.yaml
    --pretrained_model_name_or_path easyanimate --train_data_dir media --train_data_meta media/index.json
    --output_dir {out} --use_deepspeed --train_mode inpaint --loss_type flow --enable_bucket --image_sample_size 32
    --video_sample_size 32 --video_sample_n_frames 5 --video_sample_stride 1 --video_repeat 1 --tokenizer_max_length 32
    --train_batch_size 1 --vae_mini_batch 1 --max_train_steps 4 --checkpointing_steps 2 --rank 4 --network_alpha 4
    --learning_rate 0.1 --adam_epsilon 1 --seed 0 --validation_prompts shards --validation_steps 2"""
OPENRLHF = """--model.model_name_or_path decoder --ds.attn_implementation eager --ds.lora.rank 8 --train.batch_size 4
    --train.micro_batch_size 1 --train.max_epochs 1 --adam.lr 0.1 --adam.eps 1 --data.dataset preferences/train.jsonl
    --eval.dataset preferences/test.jsonl --eval.split train --eval.steps 2 --ckpt.save_steps 2
    --ckpt.path {out}/steps --ckpt.output_dir {out} --ds.zero_stage {mode}"""
PROGRAMS = {
    "llamafactory": Program(
        {
            "sft": f"{FACTORY} --stage sft --dataset sft",
            "dpo": f"{FACTORY} --stage dpo --dataset dpo",
            "dora": f"{FACTORY} --stage sft --dataset sft --use_dora",
            "rm": f"{FACTORY} --stage rm --dataset dpo",
        }
    ),
    "trl": Program(
        {
            "sft": f"trl sft {TRL} --dataset_name chats",
            "dpo": f"trl dpo {TRL} --dataset_name preferences",
            "grpo": f"""trl grpo {TRL} --dataset_name preferences --reward_model_name_or_path decoder
                --num_generations 2 --max_completion_length 8 --per_device_eval_batch_size 2""",
            "reward": f"trl reward {TRL} --dataset_name preferences --lora_task_type SEQ_CLS",
        }
    ),
    "swift": Program(
        {
            "sft": f"swift sft {SWIFT} --dataset chats/train.jsonl --val_dataset chats/test.jsonl",
            "dpo": f"""swift rlhf {SWIFT} --rlhf_type dpo --dataset chat_preferences/train.jsonl
                --val_dataset chat_preferences/test.jsonl""",
        }
    ),
    "lightning": Program({"fit": f"torchrun {RANKS} fit_lightning.py --output_dir {{out}} {{mode}}"}),
    "sentence_transformers": Program({"train": f"torchrun {RANKS} fit_sentence_transformers.py {TRAINER}"}),
    "liger": Program(
        {loss: f"torchrun {RANKS} fit_liger.py {loss} {TRAINER} --use_liger_kernel" for loss in ("sft", "dpo")},
        stand_ins="triton",
    ),
    "unsloth": Program(
        {"sft": f"torchrun {RANKS} fit_unsloth.py {TRAINER}"},
        stand_ins="triton unsloth",
    ),
    "openrlhf": Program(
        {
            "sft": f"""torchrun {RANKS} -m openrlhf.cli.train_sft {OPENRLHF} --data.input_key prompt
                --data.output_key chosen""",
            "dpo": f"torchrun {RANKS} -m openrlhf.cli.train_dpo {OPENRLHF} --data.prompt_key prompt",
        },
        plain="2",
        zero3="3",
        adapter="adapter_model.*",
        stand_ins="openrlhf",
    ),
    "axolotl": Program(
        {"sft": f"torchrun {RANKS} -m axolotl.cli.train axolotl.yaml --output_dir {{out}} {{mode}}"},
        stand_ins="axolotl",
    ),
    # Its ranks average their gradients only under DeepSpeed.
    "easyanimate": Program(
        {"train": EASYANIMATE, "save_state": f"{EASYANIMATE} --save_state"},
        plain="zero2.json",
        reference="train",  # Its last `save_state` is on one rank alone, which ZeRO-2 does not survive.
        zero3="zero3.json",
        adapter="checkpoint-4.safetensors",
        also="sample/*-image-*.gif",  # Its validation swallows errors.
        inputs="easyanimate_inputs.py",
        stand_ins="easyanimate",
    ),
}
