# The reverse model of the task that tools/ring_sums.py generates: about a minute on one CPU core.
# For its forward twin, add: direction=forward data.pairs.layout.partial=0 run_dir=runs/ring-sums-forward
run_dir: runs/ring-sums-reverse
direction: reverse
model: {layers: 2, hidden: 64, heads: 4, kv_heads: 4, ffn: 128, init_std: 0.08}
data:
  seq_len: 80
  pairs:
    path: ring-sums/train.jsonl
    tokenizer: ring-sums/tok.model
    holdout: 0.005
    layout: {step: "\n", partial: 0.5}
train: {steps: 500, batch_size: 24, zero_stage: 1, compile: false}
optimizer:
  name: muon
  lr: 1e-2
  momentum: 0.85
  weight_decay: 0.02
  embedding_lr_factor: 4
  schedule: wsd
  warmup_fraction: 0.05
  decay_fraction: 0.3
  final_lr_fraction: 0
validation: {every: 100, rows: 96}
