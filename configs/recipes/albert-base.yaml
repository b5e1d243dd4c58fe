# Lan et al. 2020, Table 1 and §4.1, with the released code's warm-up and LAMB, which has no bias correction.
# The larger sizes extend this one. These are the paper's main runs; its best drop the dropout and run longer.
extends: models/albert
model:
  width: 768
  embedding_width: 128
  max_positions: 512
  encoder: {layers: 12, heads: 12}
data: {seq_len: 512}
train: {steps: 125_000, batch_size: 4096, microbatch_size: auto, dropout: 0.1, attention_dropout: 0.1}
optimizer:
  kind: lamb
  learning_rate: 0.00176
  beta2: 0.999
  epsilon: 1e-6
  bias_correction: false
  weight_decay: 0.01
  clip_norm: 1.0
schedule: {kind: linear, warmup_steps: 3125, final_fraction: 0}
execution: {remat: auto}
