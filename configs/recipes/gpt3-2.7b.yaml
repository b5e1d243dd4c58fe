extends: gpt3-125m
model:
  width: 2560
  decoder: {layers: 32, heads: 32}
train:
  batch_size: 512
  ramp: {tokens: 6e9}
optimizer: {learning_rate: 1.6e-4}
