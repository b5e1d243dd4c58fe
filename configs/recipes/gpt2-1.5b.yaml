extends: gpt2-124m
model:
  width: 1600
  decoder: {layers: 48, heads: 25}
optimizer: {learning_rate: 2e-4}
