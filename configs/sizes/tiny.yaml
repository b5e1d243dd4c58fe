# What the tiny recipes share: each trains in seconds on a CPU.
model:
  vocab_size: 4096
  width: 64
data: {seq_len: 128}
train: {steps: 200, batch_size: 16}
optimizer: {learning_rate: 6e-3}
schedule: {kind: cosine, warmup_fraction: 0.1}
checkpoint: {every: 100}
eval: {every: 100, tokens: 32768}
