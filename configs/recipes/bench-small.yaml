# The CPU benchmark's shape: GPT-2 blocks in float32, with no dropout, clipping or document mask.
extends: models/gpt2
model:
  vocab_size: 8192
  width: 256
  decoder: {layers: 4, heads: 4}
data: {seq_len: 256, mask_documents: false}
train: {steps: 100, batch_size: 8, microbatch_size: 4}  # half a batch's activations stay in the cache
optimizer: {learning_rate: 6e-4, clip_norm: null}
schedule: {kind: constant}
execution: {dtype: float32}
