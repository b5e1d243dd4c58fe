extends: gopher-44m
model:
  width: 1536
  decoder: {layers: 12, heads: 12}
optimizer: {learning_rate: 2e-4}
