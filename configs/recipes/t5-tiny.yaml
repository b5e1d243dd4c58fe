extends: [models/t5, sizes/tiny]
model:
  init_std: 2.0
  encoder: {layers: 2, heads: 4}
  decoder: {layers: 2, heads: 4}
optimizer: {kind: adafactor, learning_rate: 5e-2, beta1: 0, weight_decay: 0, clip_norm: null}
schedule: {kind: wsd}
