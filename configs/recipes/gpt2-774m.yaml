extends: gpt2-124m
model:
  width: 1280
  decoder: {layers: 36, heads: 20}
optimizer: {learning_rate: 2.5e-4}
