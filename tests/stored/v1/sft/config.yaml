prompt_format: auto
chat_template_kwargs: {}
model: base
tokenizer: null
trust_remote_code: false
lora:
  rank: null
  alpha: 32
  target_modules: all-linear
  modules_to_save: null
top_layers: null
load_in_4bit: false
gradient_checkpointing: false
micro_batch_tokens: null
lr_scheduler_type: linear
max_grad_norm: 1.0
output: sft
resume: auto
checkpoint:
  every: 50
  keep: 1
report_to: []
progress: false
device: cpu
precision: fp32
cpu_threads: null
prompt_column: null
answer_column: null
max_length: null
seed: 0
epochs: 2.0
batch_size: 32
learning_rate: 0.01
warmup_ratio: 0.1
evaluation:
  every: null
data: sft/data.jsonl
eval_data: null
