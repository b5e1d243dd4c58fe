extends: [models/palm, sizes/tiny]
model:
  decoder: {layers: 2, heads: 4}
optimizer: {kind: adafactor, factored: false, learning_rate: 5e-2, weight_decay: 1, weight_decay_power: 2}
