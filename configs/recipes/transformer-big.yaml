extends: transformer-base
model:
  width: 1024
  init_std: 0.03125
  encoder: {heads: 16}
  decoder: {heads: 16}
train: {steps: 300_000, dropout: 0.3}
optimizer: {learning_rate: 4.9411e-4}
