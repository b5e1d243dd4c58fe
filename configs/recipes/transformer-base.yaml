# Vaswani et al. 2017, §5 and Table 3, for English-German. The paper says 65M weights, but its shape holds 63M
# with 37,000 tokens. It batches about 25,000 tokens a side by length; here pairs are packed into 96
# sequences. The peak is that of its equation 3, 1 / √(width · 4000).
extends: models/transformer
model:
  width: 512
  init_std: 0.0442
  encoder: {layers: 6, heads: 8}
  decoder: {layers: 6, heads: 8}
data: {seq_len: 256}
train: {steps: 100_000, batch_size: 96, microbatch_size: auto, dropout: 0.1}
optimizer: {learning_rate: 6.9877e-4, beta2: 0.98, epsilon: 1e-9, weight_decay: 0, clip_norm: null}
schedule: {kind: inverse_sqrt, warmup_steps: 4000}
execution: {remat: auto}
