extends: [models/electra, sizes/tiny]
model:
  init_std: 0.06
  encoder: {layers: 2, heads: 4}
objective: {generator_size: 0.5}
optimizer: {learning_rate: 3e-3}
