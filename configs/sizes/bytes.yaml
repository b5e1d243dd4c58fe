# What the bundled sweeps start from: a very small Llama, for a corpus of bytes.
extends: models/llama
model:
  vocab_size: 366
  width: 48
  init_std: 0.08
  tie_embeddings: true
  decoder: {layers: 3, heads: 3, mlp_width: 128}
data: {seq_len: 64, mask_documents: false}
train: {tokens: 2e6, batch_size: 8}
optimizer: {learning_rate: 6e-3}
schedule: {kind: linear, final_fraction: 0.02}
checkpoint: {every: 2000, keep: 1}
eval: {tokens: 65536}
log: {every: 50}
