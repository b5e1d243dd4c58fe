# The MLM + TLM model of XNLI's 15 languages (Lample and Conneau 2019, §5.1), with the released code's
# optimizer and schedule. The paper's batch of 64 is taken to be for each of its 64 GPUs. It stops when
# perplexity does, so the number of steps is our choice. Sampling languages with α = 0.7 is unconfirmed.
# Tokens are picked evenly, where the paper favours rare ones.
extends: models/xlm
model:
  width: 1024
  max_positions: 512
  encoder: {layers: 12, heads: 8, token_types: 15}
data: {seq_len: 256, temperature: 1.4286}
train: {steps: 200_000, batch_size: 4096, microbatch_size: auto, dropout: 0.1, attention_dropout: 0.1}
optimizer: {learning_rate: 1e-4, beta2: 0.98, epsilon: 1e-8, weight_decay: 0, clip_norm: 5.0}
schedule: {kind: inverse_sqrt, warmup_steps: 4000}
execution: {remat: auto}
