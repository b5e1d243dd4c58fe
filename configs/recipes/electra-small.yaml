# Clark et al. 2020, Table 6, with BERT's Adam. The larger sizes extend this one. The paper's 14M, 110M and
# 335M are the discriminator alone; the generator adds the rest. The released small model is another run, with
# a generator as wide as the discriminator.
extends: models/electra
model:
  width: 256
  embedding_width: 128
  max_positions: 512
  encoder: {layers: 12, heads: 4}
objective: {generator_size: 0.25}
data: {seq_len: 128}
train: {steps: 1_000_000, batch_size: 128, microbatch_size: auto, dropout: 0.1, attention_dropout: 0.1}
optimizer:
  learning_rate: 5e-4
  beta2: 0.999
  epsilon: 1e-6
  bias_correction: false
  weight_decay: 0.01
  clip_norm: 1.0
schedule: {kind: linear, warmup_steps: 10_000, final_fraction: 0}
execution: {remat: auto}
