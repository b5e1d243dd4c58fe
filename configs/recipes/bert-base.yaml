# Devlin et al. 2019, appendix A.2, with the released code's Adam, which has no bias correction.
# The paper saves time with sequences of 128 tokens for the first 90% of the steps; here all have 512.
extends: models/bert
model:
  width: 768
  max_positions: 512
  encoder: {layers: 12, heads: 12}
data: {seq_len: 512}
train: {steps: 1_000_000, batch_size: 256, microbatch_size: auto, dropout: 0.1, attention_dropout: 0.1}
optimizer:
  learning_rate: 1e-4
  beta2: 0.999
  epsilon: 1e-6
  bias_correction: false
  weight_decay: 0.01
  clip_norm: 1.0
schedule: {kind: linear, warmup_steps: 10_000, final_fraction: 0}
execution: {remat: auto}
