# Chowdhery et al. 2022, Table 1 and §5. The larger sizes extend this one. The paper says when the batch
# doubles only for 540B; the smaller sizes here double theirs at the same step, 50,000.
extends: models/palm
model:
  width: 4096
  decoder: {layers: 32, heads: 16, head_width: 256}
data: {seq_len: 2048}
train:
  tokens: 780e9
  batch_size: 512
  microbatch_size: auto
  stages: [[256, 26_214_400_000]]
optimizer:
  kind: adafactor
  factored: false
  learning_rate: 1e-2
  beta1: 0.9
  weight_decay: 1
  weight_decay_power: 2
  clip_norm: 1.0
schedule: {kind: inverse_sqrt, hold_steps: 10_000}
execution: {remat: auto}
