extends: gpt3-125m
model:
  width: 1024
  decoder: {layers: 24, heads: 16}
optimizer: {learning_rate: 3e-4}
