# Radford et al. 2018, §4.1. The paper trains for 100 epochs of BooksCorpus; taking that as 1B tokens is our
# choice. Adam's betas, epsilon and clipping are those of the released fine-tuning code.
extends: models/gpt1
model:
  width: 768
  max_positions: 512
  decoder: {layers: 12, heads: 12}
data: {seq_len: 512}
train: {tokens: 100e9, batch_size: 64, microbatch_size: auto, dropout: 0.1, attention_dropout: 0.1}
optimizer: {learning_rate: 2.5e-4, beta2: 0.999, epsilon: 1e-8, weight_decay: 0.01, clip_norm: 1.0}
schedule: {kind: cosine, warmup_steps: 2000, final_fraction: 0}
execution: {remat: auto}
