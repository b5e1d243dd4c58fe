# Adiwardana et al. 2020, §3.2 and §3.3. A step is eight samples on each of 2,048 cores, and 2.4M of them are
# the paper's 10T tokens, which count both sides. Its vocabulary of "8K" is taken as 8,192, and its "attention
# and feed-forward layer dropout" as these two. Adafactor's other settings are T5's.
extends: models/meena
model:
  width: 2560
  init_std: 0.0198
  encoder: {layers: 1, heads: 32}
  decoder: {layers: 13, heads: 32}
data: {seq_len: 128, target_len: 128}
train:
  steps: 2_400_000
  batch_size: 16384
  microbatch_size: auto
  attention_dropout: 0.1
  activation_dropout: 0.1
optimizer: {kind: adafactor, learning_rate: 1e-2, beta1: 0, weight_decay: 0, clip_norm: null}
schedule: {kind: inverse_sqrt, hold_steps: 10_000}
execution: {remat: auto}
