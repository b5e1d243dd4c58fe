extends: [models/transformer, sizes/tiny]
model:
  init_std: 0.125
  encoder: {layers: 2, heads: 4}
  decoder: {layers: 2, heads: 4}
optimizer: {learning_rate: 4e-3}
