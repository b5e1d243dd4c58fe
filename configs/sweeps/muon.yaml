# Muon against AdamW at equal tokens, each at its best learning rate.
extends: sizes/bytes
model:
  width: 64
  decoder: {heads: 4, mlp_width: 176}
train: {steps: 800, batch_size: 16}
optimizer: {beta2: 0.99}
schedule: {warmup_fraction: 0.1}
sweep:
  grid:
    optimizer.kind: [adamw, muon]
    optimizer.learning_rate: [2.5e-3, 5e-3, 1e-2, 2e-2]
