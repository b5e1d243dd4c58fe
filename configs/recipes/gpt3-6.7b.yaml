extends: gpt3-125m
model:
  width: 4096
  decoder: {layers: 32, heads: 32}
train:
  batch_size: 1024
  ramp: {tokens: 9e9}
optimizer: {learning_rate: 1.2e-4}
