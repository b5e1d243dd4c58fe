# The batch doubles after steps 50,000 and 115,000. The paper's 255,000 steps are 776B of its 780B tokens.
extends: palm-8b
model:
  width: 18432
  decoder: {layers: 118, heads: 48}
train:
  steps: 255_000
  batch_size: 2048
  stages: [[512, 52_428_800_000], [1024, 188_743_680_000]]
