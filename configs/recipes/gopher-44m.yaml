# Rae et al. 2021, Table 1 and §3.2. The larger sizes extend this one. The paper names plain Adam, so there is
# no weight decay; the betas and epsilon are our choice. Its warm-up starts at 1e-7, and this one at 0.
extends: [models/gopher, mixtures/gopher]
model:
  width: 512
  decoder: {layers: 8, heads: 16}
data: {seq_len: 2048}
train: {tokens: 300e9, batch_size: 128, microbatch_size: auto}
optimizer: {learning_rate: 6e-4, weight_decay: 0, clip_norm: 1.0}
schedule: {kind: cosine, warmup_steps: 1500, final_fraction: 0.1}
execution: {remat: auto}
