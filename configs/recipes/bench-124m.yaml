extends: bench-small
model:
  vocab_size: 50257
  width: 768
  max_positions: 1024
  decoder: {layers: 12, heads: 12}
data: {seq_len: 512}
train: {batch_size: 2, microbatch_size: null}
