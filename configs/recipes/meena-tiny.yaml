extends: [models/meena, sizes/tiny]
model:
  init_std: 0.125
  encoder: {layers: 1, heads: 4}
  decoder: {layers: 1, heads: 4}
optimizer: {kind: adafactor, learning_rate: 5e-2, beta1: 0, weight_decay: 0, clip_norm: null}
