# Song et al. 2019, §4.1, for a pair of languages, with the released code's heads, optimizer and schedule.
# Give it corpora with one sentence to a document. A batch of 96 stands for 3,000 tokens on each of eight
# GPUs; the number of steps is our choice. The paper gives no count of weights. Both stacks share one
# embedding here.
extends: models/mass
model:
  width: 1024
  max_positions: 512
  encoder: {layers: 6, heads: 8, token_types: 2}
  decoder: {layers: 6, heads: 8, token_types: 2}
data: {seq_len: 256}
train: {steps: 200_000, batch_size: 96, microbatch_size: auto, dropout: 0.1, attention_dropout: 0.1}
optimizer: {learning_rate: 1e-4, beta2: 0.98, epsilon: 1e-8, weight_decay: 0, clip_norm: 5.0}
schedule: {kind: inverse_sqrt, warmup_steps: 4000}
execution: {remat: auto}
