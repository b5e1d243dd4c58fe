# Radford et al. 2019 give the shape, the context and the batch, but no optimizer or length.
# Those follow GPT-3's model of the same size.
extends: models/gpt2
model:
  width: 768
  max_positions: 1024
  decoder: {layers: 12, heads: 12}
data: {seq_len: 1024, mask_documents: false}
train: {tokens: 300e9, batch_size: 512, microbatch_size: auto}
optimizer: {learning_rate: 6e-4}
schedule: {kind: cosine, warmup_tokens: 375e6, final_fraction: 0.1}
execution: {remat: auto}
