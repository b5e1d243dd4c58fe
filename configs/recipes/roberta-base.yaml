# Liu et al. 2019, Table 9. Its batch of "8k" is taken as 8,192 sequences.
extends: models/roberta
model:
  width: 768
  max_positions: 512
  encoder: {layers: 12, heads: 12}
data: {seq_len: 512}
train: {steps: 500_000, batch_size: 8192, microbatch_size: auto, dropout: 0.1, attention_dropout: 0.1}
optimizer: {learning_rate: 6e-4, beta2: 0.98, epsilon: 1e-6, weight_decay: 0.01, clip_norm: null}
schedule: {kind: linear, warmup_steps: 24_000, final_fraction: 0}
execution: {remat: auto}
