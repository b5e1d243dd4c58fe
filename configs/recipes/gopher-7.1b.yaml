# From this size on, the paper keeps its weights in bfloat16. It found float32 better, which is what we keep.
extends: gopher-44m
model:
  width: 4096
  decoder: {layers: 32, heads: 32}
train: {batch_size: 1024}
optimizer: {learning_rate: 1.2e-4, clip_norm: 0.25}
