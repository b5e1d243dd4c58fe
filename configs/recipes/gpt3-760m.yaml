extends: gpt3-125m
model:
  width: 1536
  decoder: {layers: 24, heads: 16}
optimizer: {learning_rate: 2.5e-4}
