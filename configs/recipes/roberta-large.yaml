extends: roberta-base
model:
  width: 1024
  encoder: {layers: 24, heads: 16}
optimizer: {learning_rate: 4e-4}
schedule: {warmup_steps: 30_000}
