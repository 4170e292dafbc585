base_model: decoder
adapter: lora
lora_r: 8
lora_alpha: 8
lora_dropout: 0.0
lora_target_linear: true
datasets: [{path: chats/train.jsonl, ds_type: json, type: chat_template}]
val_set_size: 4
dataset_num_proc: 1
dataloader_num_workers: 0
sequence_len: 128
micro_batch_size: 1
gradient_accumulation_steps: 2
max_steps: 4
eval_steps: 2
save_steps: 2
optimizer: sgd
learning_rate: 0.1
bf16: false
fp16: false
tf32: false
# Its fused kernels need a GPU.
lora_mlp_kernel: false
lora_qkv_kernel: false
lora_o_kernel: false
