# What `llm quickstart` trains: a few minutes on two CPU cores.
extends: llama-tiny
model:
  vocab_size: 2048
  width: 128
  init_std: 0.04
  tie_embeddings: true
  decoder: {layers: 3, heads: 4, kv_heads: 4, mlp_width: 384}
train: {steps: 500, batch_size: 16}
optimizer: {learning_rate: 3e-3}
schedule: {kind: wsd, warmup_fraction: 0.05, decay_fraction: 0.3}
checkpoint: {every: 125}
eval: {every: 125}
log: {every: 25}
