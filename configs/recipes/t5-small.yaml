# Raffel et al. 2020, §3.1.2 and §3.7. The larger sizes extend this one. The released models also mixed in
# supervised tasks, which this leaves out. The z-loss is in the released code's settings, not in the paper.
extends: models/t5
model:
  width: 512
  encoder: {layers: 6, heads: 8}
  decoder: {layers: 6, heads: 8}
objective: {z_loss: 1e-4}
data: {seq_len: 512}
train:
  steps: 1_000_000
  batch_size: 2048
  microbatch_size: auto
  dropout: 0.1
  attention_dropout: 0.1
  activation_dropout: 0.1
optimizer: {kind: adafactor, learning_rate: 1e-2, beta1: 0, weight_decay: 0, clip_norm: null}
schedule: {kind: inverse_sqrt, hold_steps: 10_000}
execution: {remat: auto}
