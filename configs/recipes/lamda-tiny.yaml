extends: [models/lamda, sizes/tiny]
model:
  init_std: 0.5
  decoder: {layers: 2, heads: 4}
optimizer: {learning_rate: 1e-2}
