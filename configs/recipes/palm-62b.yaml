extends: palm-8b
model:
  width: 8192
  decoder: {layers: 64, heads: 32}
train:
  batch_size: 1024
  stages: [[512, 52_428_800_000]]
