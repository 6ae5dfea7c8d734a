run_dir: run
direction: reverse
init_from: null
model:
  layers: 1
  hidden: 8
  heads: 2
  kv_heads: 1
  ffn: 9
  vocab_size: 333
  rope_theta: 10000.0
  norm_eps: 1.0e-05
  init_std: 0.05
data:
  seq_len: 32
  mask_documents: true
  sources:
    text:
      path: shards
      weight: 1.0
train:
  steps: 40
  batch_size: 16
  micro_batch_size: auto
  seed: 0
  precision: fp32
  zero_stage: 3
  offload: none
  attention: auto
  compile: false
  activation_checkpointing: false
optimizer:
  name: adamw
  lr: 0.03
  final_lr_fraction: 0.1
  warmup_fraction: 0.15
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  clip: 1.0
checkpoint:
  every: 500
  keep: 3
validation:
  every: 500
  rows: 256
