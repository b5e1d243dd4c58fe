extends: [models/mbart, sizes/tiny]
model:
  init_std: 0.06
  encoder: {layers: 2, heads: 4}
  decoder: {layers: 2, heads: 4}
optimizer: {learning_rate: 3e-3}
