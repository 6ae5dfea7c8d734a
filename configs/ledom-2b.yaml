# The 2B model of the LEDOM paper (arXiv 2507.01335) and its recipe: 2,244,552,704 parameters, 435B tokens.
run_dir: runs/ledom-2b
direction: reverse
model: {layers: 18, hidden: 2048, heads: 8, kv_heads: 1, ffn: 16384, vocab_size: 64128}
data:
  seq_len: 8192
  mask_documents: true
  sources:
    general: {path: shards/general, weight: 284}
    math: {path: shards/math, weight: 102}
    code: {path: shards/code, weight: 48}
train: {steps: 51856, batch_size: 1024, precision: bf16, zero_stage: 3}
optimizer:
  name: adamw
  lr: 2e-4
  final_lr_fraction: 0.1
  warmup_fraction: 0.0055
  betas: [0.9, 0.95]
  eps: 1e-8
  weight_decay: 0.1
  clip: 1.0
checkpoint: {every: 500, minutes: 60, keep_every: 5000}
